"""Each way of signing in to Google and Azure that a stand-in can play, with Lance beside it."""

import json
import os
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from prefetchd.errors import MountError
from prefetchd.settings.urls import bucket_url
from prefetchd.system.faults import Outlook

from ..support import azure
from ..support.gateway import Answer
from .conftest import DATA, assert_lance_opens, connect, fault_of, read

AZURE = "abfss://lake@tests.dfs.core.windows.net"


def application_credentials(**fields):
    (path := Path.home() / "google.json").write_text(json.dumps(fields))
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(path)


def external_account(cloud):
    (token := Path.home() / "token").write_text("hush-identity")
    application_credentials(
        type="external_account",
        audience="//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/p",
        subject_token_type="urn:ietf:params:oauth:token-type:jwt",
        token_url=f"{cloud.service.url}/token",
        credential_source={"file": str(token), "format": {"type": "text"}},
    )
    return "gs://lake"


def google_metadata(cloud):
    os.environ["GCE_METADATA_HOST"] = os.environ["GCE_METADATA_IP"] = cloud.service.url[7:]
    return "gs://lake"


def client_secret(cloud):
    os.environ.update(AZURE_AUTHORITY_HOST=cloud.service.url, AZURE_CLIENT_SECRET="hush-client")
    os.environ.update(AZURE_CLIENT_ID="client", AZURE_TENANT_ID="tenant")
    return AZURE


def workload_identity(cloud):
    client_secret(cloud)
    (token := Path.home() / "token").write_text(os.environ.pop("AZURE_CLIENT_SECRET"))
    os.environ["AZURE_FEDERATED_TOKEN_FILE"] = str(token)
    return AZURE


def managed_identity(cloud):
    del os.environ["AZURE_MSI_ENDPOINT"]
    os.environ["IDENTITY_ENDPOINT"] = f"{cloud.service.url}/metadata/identity/oauth2/token"
    return "az://lake@tests.blob.core.windows.net"


def azure_cli(cloud):
    expiry = time.strftime("%Y-%m-%d %H:%M:%S.000000", time.localtime(time.time() + 3600))
    names = f's/access_token/accessToken/; s/token_type/tokenType/; s/{{/{{"expiresOn":"{expiry}",/'
    (az := Path.home() / "az").write_text(
        f"#!/bin/sh\ncurl -sSf {cloud.service.url}/token | sed '{names}'\n"
    )
    az.chmod(0o700)
    os.environ.update(PATH=f"{az.parent}:{os.environ['PATH']}", AZURE_USE_AZURE_CLI="true")
    return AZURE


SERVICES = [external_account, google_metadata, client_secret, workload_identity, managed_identity]


@pytest.mark.parametrize("way", [*SERVICES, azure_cli])
def test_an_expired_token_is_renewed(cloud, way):
    bucket = connect(url := way(cloud))
    assert read(bucket) == DATA
    cloud.valid.clear()
    assert read(bucket) == DATA and len(cloud.issued) == 2
    assert_lance_opens(f"{url}/t.lance")


@pytest.mark.parametrize("way", SERVICES)
def test_an_outage_may_pass_and_a_refusal_lasts(cloud, way):
    url = way(cloud)
    cloud.outage = Answer(503, {}, b"hush")
    assert fault_of(url).outlook is Outlook.PASSING
    cloud.outage = Answer(401, {}, b'{"error": "invalid_client", "message": "hush"}')
    fault = fault_of(url)
    assert "sign-in service answers 401 invalid_client; " in str(fault)
    assert fault.outlook is Outlook.LASTING and not fault.is_refusal


@pytest.mark.parametrize(
    ("url", "name", "value"),
    [
        ("gs://lake", "GOOGLE_STORAGE_TOKEN", "hush-0"),
        (AZURE, "AZURE_STORAGE_TOKEN", "hush-0"),
        (AZURE, "SAS_TOKEN", "sv=1&sig=hush-0"),
    ],
)
def test_a_fixed_token(cloud, url, name, value):
    os.environ[name] = value
    cloud.issue()
    assert read(connect(url)) == DATA
    assert_lance_opens(f"{url}/t.lance")
    cloud.valid.clear()
    assert fault_of(url).status == 401


def test_a_service_account_signs_its_own_token(cloud):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    application_credentials(
        type="service_account", private_key=key.decode(), private_key_id="1", client_email="a@b"
    )
    serve = cloud.store.rule

    def take_any_jwt(request):
        if (token := request.headers["authorization"].split()[1]).count(".") == 2:
            cloud.valid.add(token)
        return serve(request)

    cloud.store.rule = take_any_jwt
    assert read(connect("gs://lake")) == DATA
    assert_lance_opens("gs://lake/t.lance")


def test_what_cannot_work_is_explained(cloud):
    for url, way in (("gs://lake", google_metadata), (AZURE, managed_identity)):
        way(cloud)
        cloud.outage = None
        assert "no keys are set" in str(fault_of(url))
    azure_cli(cloud)
    assert "az login" in str(fault_of(AZURE))
    workload_identity(cloud), external_account(cloud)
    (Path.home() / "token").unlink()
    assert "AZURE_FEDERATED_TOKEN_FILE" in str(fault_of(AZURE))
    assert "credential_source" in str(fault_of("gs://lake"))
    (Path.home() / "google.json").write_text("hush")
    for url, cause in (("gs://lake", "not JSON"), ("az://lake@a.example", "not one of Azure's")):
        with pytest.raises(MountError, match=cause):
            connect(url)


def test_each_spelling_of_a_container_is_signed_for_its_account():
    with azure.azurite() as variables:
        os.environ.update(variables)
        assert connect("abfss://lake").children("") is None
        os.environ["AZURE_STORAGE_ACCOUNT_NAME"] = "other"
        for url in (AZURE, "az://lake@tests", "az://lake@tests.blob.core.windows.net"):
            assert connect(bucket_url(url)).children("") is None
        with pytest.raises(OSError, match="403"):
            connect("az://lake").children("")
