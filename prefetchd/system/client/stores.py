"""Making obstore's store from a setup, and telling its sign-in failures from a bucket's."""

import json
import os
import re
from typing import Any

from ...settings.storage import CLIENT_SETTINGS, HEADERS, variables_read
from ..faults import Outlook, StoreFault, fault_of
from .setup import Keys, NoKeys, Setup, SignInFault, of_service

NOT_SIGNED_IN = "prefetchd is not signed in"
_CLASSES = {"aws": "S3Store", "google": "GCSStore", "azure": "AzureStore"}
_WAITS = {"read_timeout": "30s", "timeout": "1h"}  # for silence, and for a block on a slow link
_SERVICES = {
    "google": ("Google", "run `gcloud auth application-default login`, or check the account"),
    "azure": ("Azure", "check the tenant, the client and its secret or token"),
}


def make(kind: str, setup: Setup, keys: Keys | None, region: str | None) -> Any:
    """If the setup signs in and there are no `keys`, each request fails with NOT_SIGNED_IN."""
    import obstore.store

    # It runs on one of obstore's few threads, so it must never wait for a service.
    def provide() -> dict[str, str | None]:
        if keys is None:
            raise RuntimeError(NOT_SIGNED_IN)
        return keys.values | {"expires_at": None}

    config = setup.config | ({"aws_region": region} if region else {})
    client: dict[str, Any] = _WAITS | {
        name: config.pop(key) for name in CLIENT_SETTINGS if (key := f"{kind}_{name}") in config
    }
    try:
        if headers := os.environ.get(HEADERS):
            client["default_headers"] = json.loads(headers)
        return getattr(obstore.store, _CLASSES[kind])(
            config=config,
            client_options=client,
            # The library's retries reuse a request's signature, so they cannot go on for long.
            retry_config={"max_retries": 0},
            credential_provider=provide if setup.sign_in else None,
        )
    except Exception as error:
        bare = [
            n for n in variables_read(kind).values() if not n.lower().startswith(tuple(_CLASSES))
        ]
        hint = f"; Lance takes {', '.join(bare)} from the environment too" * bool(bare)
        raise SignInFault(fault_of(error).cause + hint) from None


def sign_in_fault(kind: str, error: Exception) -> StoreFault | None:
    """If the error came from obstore's own signing in."""
    text = str(error)
    if kind not in _SERVICES:
        return None
    if re.search(r"az account get-access-token|azure cli", text, re.IGNORECASE):
        return SignInFault("the Azure CLI gives no token; run `az login`", Outlook.UNKNOWN)
    if "federated token file" in text:
        return SignInFault("cannot read the file that AZURE_FEDERATED_TOKEN_FILE names; check it")
    if not re.search("token (request|response)", text):
        return None
    (cloud, fix), fault = _SERVICES[kind], fault_of(error)
    if not fault.status and re.search(r"/computeMetadata/|/metadata/identity/", text):
        return NoKeys(f"set {cloud}'s variables, as for Lance")
    if not fault.status and fault.outlook is Outlook.LASTING:
        return SignInFault(f"cannot sign in to {cloud}: {fault.strerror}")
    code = " ".join(re.findall(r'(?<="error": ")[a-z_]+|(?<="error":")[a-z_]+|AADSTS\d+', text)[:2])
    return of_service(f"{cloud}'s sign-in service", fault.status, code, fix)
