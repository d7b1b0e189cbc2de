"""The keys of a profile in ~/.aws, which Lance reads and obstore does not."""

import configparser
import os

from ..errors import MountError

_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}
_NEED_THE_SDK = {"sso_session", "sso_start_url", "role_arn", "credential_process", "login_session"}
_EXPORT = 'run `eval "$(aws configure export-credentials --format env)"` first'


def profile_settings() -> dict[str, str]:
    """What the profile adds to the variables, which come first."""
    env = os.environ
    name = env.get("AWS_PROFILE") or "default"
    has_keys = env.keys() & {
        "AWS_ACCESS_KEY_ID",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_SKIP_SIGNATURE",
    }
    try:
        profile = _section(env.get("AWS_CONFIG_FILE", "~/.aws/config"), name, f"profile {name}")
        profile |= _section(env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), name)
    except MountError:
        if has_keys:
            return {}
        raise
    settings = {}
    if "region" in profile and not env.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        settings["region"] = profile["region"]
    if has_keys:
        return settings
    if "endpoint_url" in profile and not any(key.startswith("AWS_ENDPOINT") for key in env):
        settings["endpoint"] = profile["endpoint_url"]
    if how := profile.keys() & _NEED_THE_SDK:
        raise MountError(
            f'the AWS profile "{name}" uses {min(how)}, which prefetchd cannot; {_EXPORT}'
        )
    if "AWS_PROFILE" in env and "aws_access_key_id" not in profile:
        raise MountError(
            f'the AWS profile "{name}" has no keys in ~/.aws; check AWS_PROFILE, or {_EXPORT}'
        )
    return settings | {ours: profile[theirs] for theirs, ours in _KEYS.items() if theirs in profile}


def _section(path: str, *names: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # whose message would quote a line, keys and all
        raise MountError(
            f"{path} is not an AWS settings file in UTF-8; mend it, or {_EXPORT}"
        ) from None
    return {key: value for name in names if name in parser for key, value in parser[name].items()}
