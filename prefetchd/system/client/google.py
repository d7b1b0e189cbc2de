"""Where Lance would find a token for Google Cloud Storage. obstore gets all but federated ones."""

import functools
import importlib
import json
import re
from datetime import timezone
from pathlib import Path
from typing import Any

from ...settings.storage import is_true
from ..faults import Outlook
from . import web
from .setup import Keys, Setup, SignInFault, of_service

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_FIX = "check the file that GOOGLE_APPLICATION_CREDENTIALS names"


def setup(bucket: str, given: dict[str, str]) -> Setup:
    config = given | {"google_bucket": bucket}
    if token := config.pop("google_storage_token", None):
        config["google_bearer_token"] = token
    if "google_bearer_token" in config or is_true(given.get("google_skip_signature")):
        return Setup(config)
    path = given.get("google_application_credentials")
    files = (path, given.get("google_service_account"))
    has_account = given.keys() & {"google_service_account", "google_service_account_key"}
    if path and not has_account and (account := _external_account(path)):
        return Setup(config, files, functools.partial(_exchange, account), renews=True)
    return Setup(config, files, renews=True)


def _external_account(path: str) -> dict[str, Any] | None:
    try:
        account = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise SignInFault(f"{path}: {error.strerror}; {_FIX}") from None
    except ValueError:
        raise SignInFault(f"{path} is not JSON; {_FIX}") from None
    is_external = isinstance(account, dict) and account.get("type") == "external_account"
    return account if is_external else None


def _exchange(account: dict[str, Any]) -> Keys:
    from google.auth.exceptions import GoogleAuthError

    def request(
        url: str, method: str = "GET", body: Any = None, headers: Any = None, **_: object
    ) -> web.Answer:
        answer = web.ask(method, url, body, headers)
        if answer.status != 200:
            code = b"".join(re.findall(rb'"error": *"([a-z_]+)"', answer.data)[:1]).decode()
            raise of_service("Google's sign-in service", answer.status, code, _FIX)
        return answer

    # The library's own loader would also ask Google for the project, which a reader may not see.
    source = account.get("credential_source") or {}
    kind = "aws" if "environment_id" in source else "identity_pool"
    module = importlib.import_module(
        f"google.auth.{'pluggable' if 'executable' in source else kind}"
    )
    try:
        found = module.Credentials.from_info(account, scopes=[_SCOPE])
        found.refresh(request)
    except (GoogleAuthError, ValueError, TypeError, KeyError) as error:
        cause = f"cannot sign in: the external account gives no token ({type(error).__name__})"
        raise SignInFault(f"{cause}; {_FIX}, and its credential_source", Outlook.UNKNOWN) from None
    return Keys({"token": found.token}, found.expiry.replace(tzinfo=timezone.utc).timestamp())
