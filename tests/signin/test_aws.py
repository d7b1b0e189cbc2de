"""Each way of signing in to AWS, and keys that expire or are rotated."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefetchd.errors import MountError
from prefetchd.system.client import stores
from prefetchd.system.faults import Outlook

from ..support import s3
from ..support.commands import run
from ..support.gateway import Answer, refusal
from ..support.install import CHECKOUT
from ..support.processes import program, require, until
from .conftest import DATA, assert_lance_opens, connect, fault_of, read

URL = "s3://lake"
ROLE = "arn:aws:iam::123456789012:role/reader"
KEYS = f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"
NEXT_KEYS = KEYS.replace(s3.KEY, s3.NEXT_KEY).replace(s3.SECRET, s3.NEXT_SECRET)
IN_VARIABLES = {"AWS_ACCESS_KEY_ID": s3.KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET}


def profile(text):
    Path.home().joinpath(".aws/config").write_text(f"[profile lab]\n{text}", newline="\r\n")
    os.environ["AWS_PROFILE"] = "lab"


def sso(cloud, until="2999-01-01T00:00:00Z"):
    os.environ["AWS_ENDPOINT_URL_SSO"] = cloud.service.url
    session = "[sso-session work]\nsso_region = eu-west-1\nsso_start_url = https://sso.invalid\n"
    profile(f"sso_session = work\nsso_account_id = 123456789012\nsso_role_name = r\n{session}")
    (cache := Path.home() / ".aws/sso/cache").mkdir(parents=True, exist_ok=True)
    login = json.dumps({"accessToken": "hush-login", "expiresAt": until})
    (cache / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text(login)


def assumed_role(cloud):
    os.environ["AWS_ENDPOINT_URL_STS"] = cloud.service.url
    profile(f"role_arn = {ROLE}\nsource_profile = base\nmfa_serial = arn:aws:iam::1:mfa/me\n")
    Path.home().joinpath(".aws/credentials").write_text(f"\ufeff[base]\n{KEYS}")


def web_identity(cloud):
    (token := Path.home() / "token").write_text("hush-identity")
    os.environ.update(AWS_ENDPOINT_URL_STS=cloud.service.url, AWS_ROLE_ARN=ROLE)
    os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"] = str(token)


def process(cloud):
    profile(f"credential_process = {program('curl')} -sSf {cloud.service.url}/process\n")


def container(cloud):
    (token := Path.home() / "token").write_text("hush-pod")
    os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{cloud.service.url}/role"
    os.environ["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = str(token)


def instance(cloud):
    profile("region = eu-west-1\n")
    os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = cloud.service.url
    del os.environ["AWS_EC2_METADATA_DISABLED"]


@pytest.mark.parametrize("way", [sso, assumed_role, web_identity, process, container, instance])
def test_an_expired_token_is_renewed(cloud, way):
    way(cloud)
    bucket = connect(URL)
    found = bucket.head("f")
    for request in (lambda: read(bucket), lambda: bytes(bucket.read("f", found, 0, 10))):
        cloud.valid.clear()
        assert request() == DATA
    assert len(cloud.issued) == 3


@pytest.mark.parametrize("way", [process, container, instance])
def test_lance_signs_in_the_same_way(cloud, way):
    way(cloud)
    assert_lance_opens(f"{URL}/t.lance")


def test_keys_are_renewed_once_before_they_expire(cloud, monkeypatch):
    web_identity(cloud)
    make = stores.make  # slowed, so that a request comes just as the renewal ends
    monkeypatch.setattr(stores, "make", lambda *given: time.sleep(0.2) or make(*given))
    cloud.life = 4
    bucket = connect(URL)
    bucket.head("f")
    cloud.life, (first,), others = 3600, cloud.issued, set(threading.enumerate())
    until(
        lambda: read(bucket) and cloud.store.requests[-1].headers["x-amz-security-token"] != first
    )
    until(lambda: not any("renew" in own.name for own in set(threading.enumerate()) - others))
    assert len(cloud.issued) == 2


def test_many_threads_share_one_renewal(cloud):
    web_identity(cloud)
    bucket = connect(URL)
    found = bucket.head("f")
    cloud.valid.clear()
    with ThreadPoolExecutor(300) as pool:
        assert set(pool.map(lambda _: bytes(bucket.read("f", found, 0, 10)), range(300))) == {DATA}
    assert len(cloud.issued) == 2


def test_a_store_that_refuses_every_token_is_given_up(cloud):
    web_identity(cloud)
    cloud.store.rule = lambda _: cloud.stale
    with pytest.raises(OSError, match="ExpiredToken"):
        connect(URL).children("")
    assert len(cloud.issued) <= 4


def test_an_everyday_refusal_is_rarely_a_reason_to_sign_in(cloud):
    web_identity(cloud)
    cloud.store.rule = lambda _: refusal(403, "AccessDenied")
    bucket = connect(URL)
    for _ in range(100):
        with pytest.raises(OSError, match="403"):
            bucket.children("absent")
    assert len(cloud.issued) < 10 and len(cloud.store.requests) < 110


@pytest.mark.parametrize(
    ("way", "outage"),
    [
        (sso, Answer(429, {}, b"{}")),
        (assumed_role, None),
        (web_identity, Answer(503, {}, b"hush")),
        (container, Answer(500, {}, b"hush")),
        (instance, None),
        (process, None),
    ],
)
def test_an_outage_of_the_service_may_pass(cloud, way, outage):
    way(cloud)
    bucket = connect(URL)
    read(bucket)
    cloud.outage = outage
    cloud.valid.clear()
    with pytest.raises(OSError) as caught:
        read(bucket)
    assert caught.value.outlook is Outlook.PASSING and "hush" not in str(caught.value)
    cloud.outage = False
    bucket.outlast_outages()
    assert read(bucket) == DATA


def test_keys_that_still_hold_outlast_an_outage(cloud):
    web_identity(cloud)
    bucket = connect(URL)
    read(bucket)
    cloud.outage, serve = None, cloud.store.rule
    cloud.store.rule = lambda asked: serve(asked) if asked.key == "f" else refusal(403, "No")
    with pytest.raises(OSError, match="403"):
        bucket.children("absent")
    assert len(cloud.service.requests) == 2 and read(bucket) == DATA


def test_a_lasting_failure_names_its_fix(cloud):
    assert "set AWS_PROFILE" in str(fault_of(URL))
    web_identity(cloud)
    body = b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>hush</Message></Error>"
    cloud.outage = Answer(403, {}, body + b"</ErrorResponse>")
    fault = fault_of(URL)
    assert "STS answers 403 AccessDenied; check the role" in str(fault)
    assert fault.outlook is Outlook.LASTING and not fault.is_refusal
    os.unlink(os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"])
    assert "AWS_WEB_IDENTITY_TOKEN_FILE: No such file" in str(fault_of(URL))
    profile("credential_process = sh -c 'echo hush >&2; echo hush; exit 1'\n")
    assert 'credential_process of the AWS profile "lab" fails' in str(fault_of(URL))
    profile("credential_process = echo hush\n")
    assert "malformed" in str(fault_of(URL))
    profile(f"role_arn = {ROLE}\nsource_profile = absent\n")
    assert '"absent"' in str(fault_of(URL))
    os.environ["AWS_PROFILE"] = "absent"
    with pytest.raises(MountError, match='no AWS profile "absent"'):
        connect(URL)
    Path.home().joinpath(".aws/credentials").write_text("hush\n")
    said = run("plan", f"{URL}/t.lance", code=5).stderr
    assert "mend it" in said and "hush" not in said
    os.environ.update(IN_VARIABLES)
    assert read(connect(URL)) == DATA


def test_a_new_sso_login_is_picked_up(cloud):
    sso(cloud, until="2020-01-01T00:00:00Z")
    bucket = connect(URL)
    with pytest.raises(OSError, match="run `aws sso login --profile lab`") as caught:
        read(bucket)
    assert caught.value.outlook is Outlook.LASTING
    sso(cloud)

    def reads():
        with contextlib.suppress(OSError):
            return read(bucket)

    assert until(reads) == DATA


def test_a_profile_as_people_save_it_is_read_again_when_refused(cloud):
    keys = Path.home() / ".aws/credentials"
    written = KEYS.replace("aws_secret_access_key ", "AWS_SECRET_ACCESS_KEY")
    keys.write_text(f"\ufeff[default]\n[ default ] # mine\n{written}", newline="\r\n")
    bucket = connect(URL)
    assert read(bucket) == DATA
    cloud.valid = {s3.NEXT_KEY}
    for _ in range(3):
        with pytest.raises(OSError, match="403"):
            read(bucket)
    keys.write_text(f"[default]\n{NEXT_KEYS}")
    assert read(bucket) == DATA


def test_a_profiles_endpoint_and_region_hold_with_keys_in_variables(cloud):
    config = f"[profile lab]\nendpoint_url = {cloud.store.url}\nregion = eu-north-1\n"
    Path.home().joinpath(".aws/config").write_text(config)
    os.environ.update(IN_VARIABLES, AWS_PROFILE="lab")
    del os.environ["AWS_ENDPOINT"], os.environ["AWS_REGION"]
    assert read(connect(URL)) == DATA
    assert_lance_opens(f"{URL}/t.lance")
    assert all("/eu-north-1/" in own.headers["authorization"] for own in cloud.store.requests)


def test_the_stores_endpoint_is_not_where_a_role_is_assumed(cloud):
    web_identity(cloud)
    # The proxy takes the place of STS, and lets nothing through.
    os.environ.update(AWS_ENDPOINT_URL=cloud.store.url)
    del os.environ["AWS_ENDPOINT_URL_STS"]
    assert fault_of(URL).outlook is Outlook.PASSING and not cloud.store.requests


@pytest.mark.parametrize("python", [sys.executable, f"{sys.prefix}/oldest/bin/python"])
def test_the_sdk_is_loaded_only_when_needed(cloud, python):
    require(os.path.exists(python), "scripts/setup --test installs the oldest releases")
    code = "import sys; from prefetchd.system.bucket import Bucket\n"
    code += f"print(Bucket('{URL}', False).head('f').size, 'botocore' in sys.modules)"
    web_identity(cloud)
    for more, said in (({}, "10 True\n"), (IN_VARIABLES, "10 False\n")):
        env = os.environ | more
        assert (
            subprocess.check_output([python, "-c", code], cwd=CHECKOUT, env=env, text=True) == said
        )


def test_a_job_runs_under_a_role(cloud):
    process(cloud)
    job = "import lance, os; print(lance.dataset(os.environ['PREFETCHD_PATH']).to_table().num_rows)"
    done = run("exec", f"{URL}/t.lance", "--wait", "--", sys.executable, "-c", job)
    assert done.stdout == "3\n" and "hush" not in done.stderr
