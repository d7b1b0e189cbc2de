"""Regions, URLs, variables and storage options."""

import os

import pytest

from prefetchd.errors import MountError, UsageError
from prefetchd.plan.lance.locations import as_uri
from prefetchd.settings.options import path_or_url
from prefetchd.settings.storage import is_secret, variables_for
from prefetchd.settings.urls import as_written, is_cacheable
from prefetchd.system.client import Client

from ..support import s3
from ..support.commands import run_json
from ..support.gateway import Answer
from .conftest import DATA, assert_lance_opens, connect, fault_of, read

URL = "s3://lake"


@pytest.fixture
def cloud(cloud):
    os.environ.update(s3.variables(cloud.store))
    return cloud


def apply(changes):
    for name, value in changes.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@pytest.mark.parametrize("how", ["redirect", "error"])
@pytest.mark.parametrize("first", [read, lambda bucket: bucket.children("")])
def test_a_wrong_region_is_corrected(cloud, how, first):
    cloud.region = "eu-west-3"
    if how == "error":
        body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>"
        cloud.elsewhere = lambda: Answer(400, {}, body)
    bucket = connect(URL)
    assert first(bucket)
    cloud.store.requests.clear()
    assert read(bucket) == DATA and len(cloud.store.requests) == 2


@pytest.mark.parametrize("named", ["us-east-1", "a.example/", ""])
def test_a_redirect_that_leads_nowhere_is_given_up(cloud, named):
    cloud.store.rule = lambda _: Answer(301, {"x-amz-bucket-region": named})
    assert "another region" in str(fault_of(URL)) and len(cloud.store.requests) < 8


def test_an_express_bucket_is_known_by_its_name():
    client = Client("s3://lake--use1-az4--x-s3")
    assert client.store.config["s3_express"] == "true" and not client.lists_in_order
    assert Client(URL).lists_in_order


def test_variables_need_no_prefix(cloud):
    for name in list(s3.variables(cloud.store))[:5]:
        os.environ[name.removeprefix("AWS_")] = os.environ.pop(name)
    assert read(connect(URL)) == DATA
    assert_lance_opens(f"{URL}/t.lance")
    os.environ["TIMEOUT"] = "30"
    with pytest.raises(MountError, match="TIMEOUT"):
        connect(URL)


@pytest.mark.parametrize(
    "names",
    [
        ("ENDPOINT", "AWS_ENDPOINT"),
        ("AWS_ENDPOINT_URL", "ENDPOINT"),
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"),
    ],
)
def test_the_alias_that_wins_is_lances(cloud, names):
    del os.environ["AWS_ENDPOINT"]
    os.environ.update(zip(names, (cloud.store.url, cloud.service.url), strict=True))
    assert read(connect(URL)) == DATA
    assert_lance_opens(f"{URL}/t.lance")


def test_options_beat_all_that_the_environment_says(cloud):
    wrong = cloud.service.url
    os.environ.update(endpoint=wrong, AWS_ENDPOINT=wrong, AWS_ENDPOINT_URL_S3=wrong)
    os.environ.update(AWS_SESSION_TOKEN="old", TOKEN="old", AWS_ALLOW_HTTP="false")
    cloud.valid = {s3.NEXT_KEY}
    options = {"Endpoint_URL": cloud.store.url, "allow_http": True, "unknown": "x"}
    options |= {"access_key_id": s3.NEXT_KEY, "aws_secret_access_key": s3.NEXT_SECRET}
    apply(variables_for(URL, options | {"headers.x-team": "vision", "client_max_retries": 2}))
    assert read(connect(URL)) == DATA
    assert cloud.store.requests[-1].headers["x-team"] == "vision"
    assert os.environ["OBJECT_STORE_CLIENT_MAX_RETRIES"] == "2" and "UNKNOWN" not in os.environ
    assert_lance_opens(f"{URL}/t.lance")


def test_an_option_is_for_the_urls_own_store():
    def set_by(url):
        return [name for name, value in variables_for(url, {"token": "x"}).items() if value]

    urls = (URL, "s3+ddb://lake", "abfss://lake", "hf://datasets/a/b", "gs://lake", "/data")
    found = [["AWS_SESSION_TOKEN"]] * 2 + [["AZURE_STORAGE_TOKEN"], ["HF_TOKEN"], [], []]
    assert list(map(set_by, urls)) == found
    assert variables_for(URL, {"aws_provider_scheme": "irsa"})["AWS_ACCESS_KEY_ID"] is None


@pytest.mark.parametrize(
    "options",
    [
        {"allow_http": "hush"},
        {"timeout": 30},
        {"client_max_retries": "hush"},
        {"endpoint": "hush:9000"},
        {"region": None},
        {"token": "hush\0"},
        {"region": "hush", "aws_region": "other"},
        {"aws_provider_scheme": "hush"},
        ["hush"],
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError) as caught:
        variables_for(URL, options)
    assert "hush" not in str(caught.value)


def test_secrets_are_told_by_name():
    secret = "AWS_SECRET_ACCESS_KEY token sas_key client_secret service_account_key headers.a"
    plain = "region endpoint service_account aws_sse_kms_key_id federated_token_file"
    assert all(map(is_secret, secret.split())) and not any(map(is_secret, plain.split()))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("S3://lake//a%20b%2520c/", "s3://lake/a b%20c"),
        ("gs://lake/100%/a%23b%3Fc%3D", "gs://lake/100%/a#b?c="),
        ("az://lake@tests/t", "az://lake@tests.blob.core.windows.net/t"),
        ("abfss://lake@tests.dfs.core.windows.net/é", "abfss://lake@tests.dfs.core.windows.net/é"),
    ],
)
def test_a_url_is_decoded_once(written, meant):
    url = path_or_url(written)
    assert url == path_or_url(url) == path_or_url(as_written(url)) == meant
    assert path_or_url(as_uri(url)) == meant and is_cacheable(url)


def test_what_names_no_place_in_a_bucket_is_refused():
    others = ["hf://datasets/a/b", "s3+ddb://lake/t", "oss://lake/t", "memory://t"]
    assert not any(map(is_cacheable, others))
    bad = ["s3://lake/%2e%2e/t", "s3://lake/%00", "s3://lake/%ff", "s3://me@lake", "az://a:hush@b"]
    for url in others + bad:
        with pytest.raises(UsageError) as caught:
            path_or_url(url)
        assert "hush" not in str(caught.value)


def test_an_escaped_url_is_the_table_that_lance_opens(cloud):
    assert_lance_opens(as_written(path_or_url(written := f"{URL}/a%20b%2520%C3%A9.lance")))
    assert run_json("plan", written)["version"] == 1
    assert run_json("warm", written, "--where", "id > 1")
