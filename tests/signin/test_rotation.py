"""A mount takes new keys with no restart."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefetchd.errors import UsageError
from prefetchd.system.client import variables

from ..daemon.test_systemd import boot  # noqa: F401
from ..support import s3
from ..support.cloud import Cloud
from ..support.gateway import gateway
from ..support.processes import no_sign_in
from .conftest import DATA, connect, read

KEYS = f"AWS_ACCESS_KEY_ID={s3.KEY}\nAWS_SECRET_ACCESS_KEY={s3.SECRET}\n"
NEXT_KEYS = f"AWS_ACCESS_KEY_ID={s3.NEXT_KEY}\nAWS_SECRET_ACCESS_KEY={s3.NEXT_SECRET}\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "_file", None)
    monkeypatch.setattr(variables, "_from_file", {})
    return tmp_path / "credentials"


def test_the_file_is_read_as_systemd_reads_it(file):
    lines = ["\ufeffA = one two ", "# B=no", ";B=no", "C='x\\y'", r'D="\"\n"', "export E=a\\", "b="]
    file.write_text("\n".join([*lines, "F='{", "G=1}'"]), newline="\r\n")
    variables.follow(str(file))
    found = ["one two", None, "x\\y", '"\\n', "ab=", "{\nG=1}", None]
    assert [os.environ.get(name) for name in "ABCDEFG"] == found
    file.write_text(KEYS, "utf-16")
    with pytest.raises(UsageError, match="UTF-8"):
        variables.follow(str(file))


def test_the_file_is_read_again_when_its_keys_are_refused(cloud, file):
    file.write_text(f"AWS_ENDPOINT={cloud.store.url}\n{KEYS}AWS_SESSION_TOKEN={cloud.issue()}\n")
    variables.follow(str(file))
    bucket = connect("s3://lake")
    assert read(bucket) == DATA
    cloud.valid = {s3.NEXT_KEY}
    for unfinished in (b"", b"\xff"):
        file.write_bytes(unfinished)
        with pytest.raises(OSError, match="400"):
            read(bucket)
    file.write_text(NEXT_KEYS)
    assert read(bucket) == DATA


@pytest.mark.root
def test_a_mount_under_systemd_takes_rotated_keys(boot, wheel):  # noqa: F811
    machine = boot()
    (installer,) = wheel.parents[1].glob("lib/*/site-packages/prefetchd/systemd/install.sh")
    machine.sh(f"bash {installer}")
    with ThreadPoolExecutor(1) as thread:  # which ends in the machine's network namespace
        thread.submit(rotate, machine).result()


def rotate(machine):
    with open(f"/proc/{machine.init}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    with s3.server() as server, gateway(server) as store, gateway() as service:
        cloud = Cloud(store, service)

        def assert_reads(name):
            server.client().put(name, name.encode())
            assert machine.sh(f"cat /mnt/b/{name}") == name

        settings = s3.variables(store) | no_sign_in() | {"ORIGIN": "s3://lake"}
        del settings["AWS_ACCESS_KEY_ID"], settings["AWS_SECRET_ACCESS_KEY"]
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        machine.write("/etc/prefetchd/mounts/b.conf", f"{lines}MOUNTPOINT=/mnt/b\n")
        home = "/root"
        machine.sh(f"mkdir -p {home}/.aws")
        machine.write(f"{home}/.aws/credentials", f"[default]\n{KEYS}")
        machine.sh("sed -i 's|::/:|::/root:|' /etc/passwd; systemctl start prefetchd-mount@b")
        pid = machine.main_pid("prefetchd-mount@b")
        assert_reads("by-profile")

        cloud.valid.clear()
        fetch = f"curl -sSf {service.url}/process"
        machine.write(f"{home}/keys.sh", fetch)
        process = "[default]\ncredential_process = sh -c 'sh $HOME/keys.sh'\n"
        machine.write(f"{home}/.aws/credentials", process)
        assert_reads("by-process")

        for key, keys in ((s3.NEXT_KEY, NEXT_KEYS), (s3.KEY, KEYS)):
            cloud.valid, cloud.outage = {key}, None
            machine.write("/etc/prefetchd/mounts/b.credentials", keys)
            assert_reads(f"by-{key}")
        assert machine.main_pid("prefetchd-mount@b") == pid
        machine.sh("systemctl stop prefetchd-mount@b")
