"""The account of a container on Azure. obstore signs in there in every way that Lance does."""

import re

from ...settings.storage import is_true
from .setup import Setup, SignInFault

_FIXED = {"azure_storage_account_key", "azure_storage_sas_key", "azure_storage_token"}


def setup(bucket: str, given: dict[str, str]) -> Setup:
    container, _, host = bucket.partition("@")
    config = given | {"azure_container_name": container}
    if workspace := re.fullmatch(r"([^.]+\.z[^.]*)\..*fabric\.microsoft\.com", host):
        config["azure_storage_account_name"] = workspace[1]
        config["azure_storage_endpoint"] = f"https://{host}"
    elif known := re.fullmatch(
        r"([^.]+)\.(?:dfs|blob)\.(?:core\.windows\.net|(fabric)\.microsoft\.com)", host
    ):
        config["azure_storage_account_name"] = known[1]
        config |= {"azure_use_fabric_endpoint": "true"} if known[2] else {}
    elif host:
        raise SignInFault(
            "its host is not one of Azure's; write az://CONTAINER@ACCOUNT/PREFIX, and name the "
            "host in AZURE_STORAGE_ENDPOINT"
        )
    files = (given.get("azure_federated_token_file"),)
    is_fixed = given.keys() & _FIXED or is_true(given.get("azure_skip_signature"))
    return Setup(config, files, renews=not is_fixed)
