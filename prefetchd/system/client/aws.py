"""Where Lance would find the keys, endpoint and region of a bucket on S3."""

import functools
import os

from ...settings.storage import is_true
from . import profiles
from .setup import Keys, Setup, SignInFault

_KEYS = ("aws_access_key_id", "aws_secret_access_key")
_NEED_THE_SDK = {"sso_session", "sso_start_url", "role_arn", "credential_process", "login_session"}
_LANCES_REGION = "us-west-2"


def setup(bucket: str, given: dict[str, str]) -> Setup:
    """The config has no region if the bucket should be asked for it."""
    chosen = os.environ.get("AWS_PROFILE", "").strip()
    has_keys = all(key in given for key in _KEYS) or is_true(given.get("aws_skip_signature"))
    try:
        sections = profiles.read()
    except SignInFault:
        if not has_keys:
            raise
        sections = {}
    name = chosen or "default"
    profile = sections.get(f"profile {name}", {})
    is_plain = all(profile.get(key) for key in _KEYS) and not profile.keys() & _NEED_THE_SDK
    config = given | {"aws_bucket": bucket}
    # Lance overlooks the default profile's endpoint, but that profile's keys work nowhere else.
    if (chosen or (is_plain and not has_keys)) and profile.get("endpoint_url"):
        config.setdefault("aws_endpoint", profile["endpoint_url"])
    if endpoint := config.get("aws_endpoint_url_s3"):
        config["aws_endpoint"] = endpoint
    if bucket.endswith("--x-s3"):
        config["aws_s3_express"] = "true"
    home = given.get("aws_region") or given.get("aws_default_region") or profile.get("region")
    if home or "aws_endpoint" in config or is_true(config.get("aws_s3_express")):
        config["aws_region"] = home or _LANCES_REGION
    if has_keys:
        return Setup(config, profiles.files())
    if is_plain:
        values = {key.removeprefix("aws_"): profile[key] for key in _KEYS}
        keys = Keys({**values, "token": profile.get("aws_session_token") or None}, None)
        return Setup(config, profiles.files(), lambda: keys)
    if chosen and sections and f"profile {name}" not in sections:
        raise SignInFault(f'there is no AWS profile "{name}" in ~/.aws; check AWS_PROFILE')
    tokens = ("aws_web_identity_token_file", "aws_container_authorization_token_file")
    files = (*profiles.files(), *map(given.get, tokens), profile.get("web_identity_token_file"))
    signs_in = bool(profile.keys() & _NEED_THE_SDK)
    sign_in = functools.partial(_by_sdk, sections, name, signs_in, home, given)
    return Setup(config, files, sign_in, renews=True)


def _by_sdk(
    sections: profiles.Sections, name: str, signs_in: bool, home: str | None, given: dict[str, str]
) -> Keys:
    from .aws_sdk import sign_in  # which is slow to import

    return sign_in(sections, name, signs_in, home, given.get("aws_metadata_endpoint"))
