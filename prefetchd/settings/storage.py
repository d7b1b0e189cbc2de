"""Lance's storage options, and the variables that stand for them."""

import json
import os
import re
from collections.abc import Mapping

from ..errors import UsageError
from .urls import STORES, scheme_of

HEADERS = "PREFETCHD_STORAGE_HEADERS"  # Lance has no variable for its `headers.NAME` options

# A setting's names, as object_store reads them, with its own first. A name may also be written
# without the store's prefix, unless it has a `!`.
_OF_ANY_CLIENT = """
    allow_http allow_invalid_certificates disable_system_certificates connect_timeout
    default_content_type http1_only http2_only http2_keep_alive_interval http2_keep_alive_timeout
    http2_keep_alive_while_idle http2_max_frame_size pool_idle_timeout pool_max_idle_per_host
    proxy_url proxy_ca_certificate proxy_excludes randomize_addresses read_timeout timeout
    user_agent
"""
CLIENT_SETTINGS = _OF_ANY_CLIENT.split()
_OF_A_STORE = {
    "aws": """
        access_key_id secret_access_key session_token,token region default_region
        endpoint,endpoint_url !endpoint_url_s3 virtual_hosted_style_request s3_express
        imdsv1_fallback metadata_endpoint unsigned_payload checksum_algorithm request_payer
        container_credentials_relative_uri container_credentials_full_uri
        container_authorization_token_file web_identity_token_file role_arn role_session_name
        endpoint_url_sts copy_if_not_exists conditional_put disable_tagging disable_bulk_delete
        server_side_encryption sse_kms_key_id sse_bucket_key_enabled sse_customer_key_base64
    """,
    "google": """
        service_account,service_account_path service_account_key application_credentials
        base_url bearer_token !storage_token
    """,
    "azure": """
        storage_account_name storage_account_key,storage_access_key,storage_master_key
        storage_sas_key,storage_sas_token storage_token storage_client_id,client_id
        storage_client_secret,client_secret storage_authority_host,authority_host
        storage_tenant_id,storage_authority_id,tenant_id,authority_id storage_use_emulator
        storage_endpoint,endpoint msi_endpoint,identity_endpoint object_id msi_resource_id
        federated_token_file use_fabric_endpoint use_azure_cli disable_tagging
        fabric_token_service_url fabric_workload_host fabric_session_token
        fabric_cluster_identifier credential_type storage_encryption_key
    """,
}
_ALLOW_HTTP = ("AZURE_STORAGE_ALLOW_HTTP", "AZURE_STORAGE_USE_HTTP", "AWS_ALLOW_HTTP")  # any store
_LANCES_OWN = {
    "client_max_retries": "OBJECT_STORE_CLIENT_MAX_RETRIES",
    "client_retry_timeout": "OBJECT_STORE_CLIENT_RETRY_TIMEOUT",
}
_TRUE = "1|true|on|yes|y"
_FORMS = {
    r"client_(max_retries|retry_timeout)|_per_host|_frame_size": (r"\d+", "a whole number"),
    r"timeout|interval": (r"(\d+(\.\d+)? *[a-z]+ *)+", "a time with its unit, such as 30s"),
    r"_(allow|disable|use)_\w+|_(only|idle|addresses|signature|request|express|payload|fallback)": (
        f"{_TRUE}|0|false|off|no|n",
        "true or false",
    ),
    r"aws_endpoint(_url_\w+)?|storage_endpoint|base_url": (r"https?://\S+", "an http(s):// URL"),
}
_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


def _names(store: str) -> dict[str, str]:
    names = {"bearer_token": "azure_storage_token"} if store == "azure" else {}
    for setting in (*CLIENT_SETTINGS, "skip_signature", *_OF_A_STORE[store].split()):
        aliases = setting.lstrip("!").split(",")
        spellings = [f"{store}_{alias}" for alias in aliases]
        spellings += [alias.removeprefix("storage_") for alias in aliases if setting[0] != "!"]
        names |= dict.fromkeys(spellings, spellings[0])
    return names


_NAMES = {store: _names(store) for store in _OF_A_STORE}


def is_true(value: str | None) -> bool:
    return bool(re.fullmatch(_TRUE, value or "", re.IGNORECASE))


def is_secret(key: str) -> bool:
    key = key.strip().lower()
    return key.startswith("headers.") or bool(
        re.search(r"(secret|password|token|key|access_key_id|key_base64|credential)$", key)
    )


def variables_read(store: str) -> dict[str, str]:
    """The variable that Lance would take each of a store's settings from."""
    names = [name for name in list(os.environ) if name.lower() in _NAMES[store]]
    # Of two names for one setting, Lance takes the environment's first, but for Azure its last.
    found = {_NAMES[store][name.lower()]: name for name in names[:: 1 if store == "azure" else -1]}
    return found | {f"{store}_allow_http": name for name in _ALLOW_HTTP if name in os.environ}


def _text(key: str, setting: str, value: object) -> str:
    """No message repeats the value, which may be a secret."""
    if not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
        raise UsageError(f"the storage option {key} must be text, a whole number or a boolean")
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    for pattern, (form, wanted) in _FORMS.items():
        if text and re.search(f"({pattern})$", setting):
            if not re.fullmatch(form, text, re.IGNORECASE):
                raise UsageError(f"the storage option {key} must be {wanted}")
            break
    return text


def _shadowing(scheme: str) -> list[str]:
    """The settings that would come before the source that `aws_provider_scheme` names."""
    before = [*_AWS_KEYS, "aws_profile"]
    known = {"": [], "token": [], "irsa": before, "ecs": [*before, "aws_web_identity_token_file"]}
    if scheme not in known:
        raise UsageError("the storage option aws_provider_scheme must be token, ecs or irsa")
    return known[scheme]


def variables_for(url: str, options: Mapping[str, object]) -> dict[str, str | None]:
    """The changes to the environment that stand for `options`. None removes a variable.

    As in Lance, a key that the URL's store does not know is ignored.
    """
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise UsageError('storage options are a mapping of names, such as {"region": "eu-west-1"}')
    scheme = scheme_of(url)
    store = STORES.get(scheme.removesuffix("+ddb"), "")
    names, given, headers = _NAMES.get(store, {}), dict[str, str](), {}
    for written, value in options.items():
        key = written.strip().lower()
        if key.startswith("headers."):
            headers[key.removeprefix("headers.")] = _text(written, "", value)
            continue
        if key in _LANCES_OWN or key.startswith("lance_aimd_"):
            setting = _LANCES_OWN.get(key, key).lower()
        elif key in names or (store, key) == ("aws", "aws_provider_scheme"):
            setting = names.get(key, key)
        elif scheme in ("hf", "oss") and re.fullmatch(r"\w+", key):
            setting = f"{scheme}_{key.removeprefix(f'{scheme}_')}"
        else:
            continue
        if given.setdefault(setting, text := _text(written, setting, value)) != text:
            raise UsageError(f"the storage option {written} is given twice, under two names")
    if "aws_access_key_id" in given and "aws_secret_access_key" in given:
        given.setdefault("aws_session_token", "")
    if "aws_endpoint" in given:
        given.setdefault("aws_endpoint_url_s3", "")
    given |= dict.fromkeys(_shadowing(given.pop("aws_provider_scheme", "")), "")
    aliases = [*map(str.upper, names), *os.environ]
    changes: dict[str, str | None] = {
        own: None for own in aliases if names.get(own.lower()) in given
    }
    if (allowed := given.get(f"{store}_allow_http")) is not None:
        changes |= {name: allowed or None for name in _ALLOW_HTTP if name in os.environ}
    changes |= {setting.upper(): text or None for setting, text in given.items()}
    return changes | ({HEADERS: json.dumps(headers)} if headers else {})
