"""The README's "Deploy it" block, run as typed by a user with sudo, under a real systemd."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support import clips, s3
from ..support.install import CHECKOUT, copy_checkout, local_index
from ..support.processes import program
from .test_systemd import boot  # noqa: F401

_AS_USER = "setpriv --reuid user --regid user --clear-groups env HOME=/home/user"


def deploy_block():
    section = (CHECKOUT / "README.md").read_text().split("\n## Deploy it\n")[1].split("\n## ")[0]
    (block,) = re.findall(r"^```sh\n(.*?)^```$", section, re.M | re.S)
    return block


def add_a_user_with_sudo(machine):
    machine.sh("mkdir -p /home/user /etc/pam.d; mkdir -m 700 /root; chown 1000 /home/user")
    machine.write(
        "/etc/passwd", "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n"
    )
    machine.write("/etc/group", "root:x:0:\nuser:x:1000:\n")
    machine.write("/etc/hosts", f"127.0.0.1 localhost {machine.sh('uname -n')}\n")
    stages = ("auth", "account", "session")
    machine.write("/etc/pam.d/sudo", "".join(f"{own} required pam_permit.so\n" for own in stages))
    rules = "Defaults secure_path=/usr/local/bin:/usr/sbin:/usr/bin\nuser ALL=(ALL) NOPASSWD: ALL\n"
    machine.write("/etc/sudoers", rules)


def give_root_a_profile(machine, server):
    """It alone has the keys. Returns the variables that keep every client on loopback."""
    machine.sh("mkdir /root/.aws")
    machine.write(
        "/root/.aws/config", f"[default]\nregion = us-east-1\nendpoint_url = {server.url}\n"
    )
    machine.write(
        "/root/.aws/credentials",
        f"[default]\naws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n",
    )
    fallbacks = ["METADATA_ENDPOINT", "EC2_METADATA_SERVICE_ENDPOINT", "ENDPOINT_URL_STS"]
    local = " ".join(f"AWS_{name}=http://127.0.0.1:1" for name in fallbacks)
    local += f" AWS_ENDPOINT={server.url} AWS_ALLOW_HTTP=true"
    machine.sh("mkdir /etc/systemd/system/service.d")
    machine.write(
        "/etc/systemd/system/service.d/test.conf",
        f"[Service]\nEnvironment={local}\nStandardOutput=append:/work/journal\n",
    )
    return local


@pytest.mark.root
def test_the_deploy_block_works_as_typed(home, wheel, boot):  # noqa: F811
    program("sudo")
    settings = local_index(home / "index", wheel)
    checkout = copy_checkout(home / "checkout")
    (home / "block").write_text(deploy_block())
    # The job's own environment has a `python` with pylance, and no prefetchd command.
    (home / "bin").mkdir()
    (home / "bin/python").write_text(f'#!/bin/sh\nexec {wheel.with_name("python")} -I "$@"\n')
    (home / "bin/python").chmod(0o755)
    machine = boot(home / "index")
    machine.write("/etc/pip.conf", settings)
    add_a_user_with_sudo(machine)

    def deploy():
        with open(f"/proc/{machine.init}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        with s3.server() as server:
            train, digest = clips.write(server, ["caption", "meta.fps"])
            (checkout / "train.py").write_text(train)
            local = give_root_a_profile(machine, server)
            user = f"{_AS_USER} PATH=/work/bin:/usr/local/bin:/usr/bin {local}"
            user = f"cd /work/checkout; umask 077; {user}"  # sudo keeps a hardened node's umask
            said = machine.sh(
                f"{user} AWS_SESSION_TOKEN=short-lived bash -e /work/block", limit=280
            )
            assert said.splitlines()[-1] == digest
            assert (
                machine.sh(f"{user} prefetchd wait clips --timeout 60s --require-verified") == "1"
            )
            units = "prefetchd prefetchd-mount@lake"
            assert machine.sh(f"systemctl is-enabled {units}").split() == ["enabled"] * 2
            stored = machine.sh(f"grep -rlF -e short-lived -e {s3.SECRET} /etc", check=False)
            assert stored.stdout == ""
            machine.sh(f"systemctl stop {units}")

    with ThreadPoolExecutor(1) as thread:  # which ends in the machine's network namespace
        failure = thread.submit(deploy).exception()
    print(machine.sh("cat /work/journal", check=False).stdout)
    if failure:
        raise failure
