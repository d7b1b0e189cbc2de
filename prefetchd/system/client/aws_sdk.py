"""Keys from botocore's chain: SSO, roles, a credential process, a container or the instance."""

import os
import re
import tempfile
from typing import Any

import botocore.config
import botocore.exceptions as errors
import botocore.session
from botocore.parsers import ResponseParserError

from ..faults import Outlook
from . import profiles
from .setup import Keys, NoKeys, SignInFault, of_service

_METADATA = "ec2_metadata_service_endpoint"
_OF_SETTINGS = (
    errors.InvalidConfigError,
    errors.PartialCredentialsError,
    errors.MissingDependencyException,
)


class _Session(botocore.session.Session):  # type: ignore[misc]
    def create_client(self, service_name: str, *args: Any, **options: Any) -> Any:
        """An endpoint that names no service is the store's, and Lance never signs in there."""
        variable = f"AWS_ENDPOINT_URL_{service_name.upper().replace('-', '_')}"
        services = self.full_config["services"].get(self.get_scoped_config().get("services"), {})
        has_own = variable in os.environ or service_name.replace("-", "_") in services
        ours = botocore.config.Config(
            connect_timeout=5,
            read_timeout=20,
            retries={"total_max_attempts": 1},  # the request that needs the keys is retried
            ignore_configured_endpoint_urls=not has_own,
        )
        options["config"] = options["config"].merge(ours) if options.get("config") else ours
        return super().create_client(service_name, *args, **options)


def sign_in(
    sections: profiles.Sections, name: str, signs_in: bool, region: str | None, metadata: str | None
) -> Keys:
    """Each call starts afresh, so it sees new files, and no keys that a store has refused."""
    # Lance asks for no MFA code, and botocore would ask on the job's terminal.
    clean = {f"profile {name}": dict[str, str]()} | {
        title: {key: value for key, value in own.items() if key != "mfa_serial"}
        for title, own in sections.items()
    }
    # botocore reads settings only from a path, and refuses a BOM or a repeated section.
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryFile("w", dir=in_memory) as copy:
        print(profiles.as_text(clean), file=copy, flush=True)
        fixed = {
            "profile": name,
            "region": region or "us-east-1",
            "config_file": f"/proc/self/fd/{copy.fileno()}",
            "credentials_file": os.devnull,
        }
        session = _Session({key: (None, None, value, None) for key, value in fixed.items()})
        if signs_in:  # which puts the profile before a web identity in variables, as Lance does
            session.set_config_variable("profile", name)
        try:
            if metadata and not session.get_config_variable(_METADATA):
                session.set_config_variable(_METADATA, metadata)
            session.get_component("credential_provider").remove("env")
            found = session.get_credentials()
            keys = found and found.get_frozen_credentials()
        except Exception as error:
            raise _explained(error, name) from None
    if not keys:
        raise NoKeys("set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    expiry = getattr(found, "_expiry_time", None)  # it has no public name
    values = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
    return Keys(values | {"token": keys.token}, expiry and expiry.timestamp())


def _explained(error: Exception, name: str) -> SignInFault:
    """The text of most of these may quote what a service or a process printed."""
    login = f"run `aws sso login --profile {name}`"
    if isinstance(error, errors.SSOError | errors.TokenRetrievalError):
        return SignInFault(f"the AWS SSO login is missing or has expired; {login}")
    if isinstance(error, errors.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = "".join(re.findall(r"^[A-Za-z]+$", error.response.get("Error", {}).get("Code", "")))
        if error.operation_name.startswith("AssumeRole"):
            return of_service("AWS STS", status, code, "check the role, and who may assume it")
        return of_service("AWS SSO", status, code, f"{login}, and check its account and role")
    if isinstance(error, errors.SSLError):
        return SignInFault(
            "cannot sign in: TLS fails; name the issuer in AWS_CA_BUNDLE", Outlook.UNKNOWN
        )
    if isinstance(error, errors.ConnectionError | errors.HTTPClientError | ResponseParserError):
        return of_service("AWS's sign-in service", 0, "", "")
    if isinstance(error, errors.CredentialRetrievalError):
        if error.kwargs["provider"] == "container-role":
            status = int("".join(re.findall(r"non 200 response \(?(\d+)", str(error))[:1]) or 0)
            return of_service("the container's credential service", status, "", "check its role")
        if error.kwargs["provider"] == "custom-process":
            cause = f'the credential_process of the AWS profile "{name}" fails; run it to see why'
            return SignInFault(cause, Outlook.UNKNOWN)
        return NoKeys(f'check the credential_source of the AWS profile "{name}"')
    if isinstance(error, OSError):
        return SignInFault(f"cannot sign in: {error.filename}: {error.strerror}; check that path")
    if isinstance(error, _OF_SETTINGS):
        return SignInFault(f"cannot sign in: {error}")
    cause = f"cannot sign in: the keys given are expired or malformed ({type(error).__name__})"
    return SignInFault(f'{cause}; check the AWS profile "{name}"', Outlook.UNKNOWN)
