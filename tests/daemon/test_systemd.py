"""The units and the installer from the wheel, under a real systemd in namespaces of its own."""

import contextlib
import ctypes
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ..support import s3
from ..support.commands import toml
from ..support.install import CHECKOUT
from ..support.mounts import require_fuse
from ..support.processes import family, program, require, running, until
from ..support.sites import write


class Machine:
    def __init__(self, init):
        self.init = init

    def sh(self, script, check=True, limit=120):
        argv = ["nsenter", "--all", "--target", str(self.init), "sh", "-ec", script]
        env = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin"}
        done = subprocess.run(argv, capture_output=True, text=True, env=env, timeout=limit)
        assert not check or done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
        return done.stdout.strip() if check else done

    def write(self, path, text):
        Path(f"/proc/{self.init}/root{path}").write_text(text)

    def main_pid(self, unit):
        return int(self.sh(f"systemctl show -P MainPID {unit}"))

    def restarts_after(self, unit, signal):
        old = self.main_pid(unit)
        self.sh(f"kill -{signal} {old}")
        until(lambda: self.main_pid(unit) not in (0, old), f"{unit} to restart")
        until(lambda: self.sh(f"systemctl show -P ActiveState {unit}") == "active")


@pytest.fixture
def boot(home, wheel, stack):
    require(
        os.path.realpath(wheel.with_name("python")).startswith("/usr/bin/"), "needs /usr's Python"
    )
    program("systemctl"), require_fuse()
    groups = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True)
    (group := Path(groups.split()[0], f"prefetchd-test-{os.getpid()}")).mkdir()

    def remove_group():
        until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for directory, _, _ in os.walk(group, topdown=False):
            os.rmdir(directory)

    stack.callback(remove_group)
    (home / "units").mkdir()
    for target in ("sysinit", "basic", "booted", "multi-user"):
        (home / f"units/{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")

    def boot(*shared):
        enter = 'echo $$ >"$0/cgroup.procs"; '
        enter += 'exec unshare -Cmpnuif --kill-child --propagation private "$@"'
        script = Path(__file__).with_name("boot_systemd.sh")
        argv = ["sh", "-c", enter, group, "sh", script, home, wheel.parents[1], *shared]
        process = stack.enter_context(running(argv, home / "log", lambda: True))

        def init():
            assert process.poll() is None, (home / "log").read_text()
            for pid in family(process.pid)[1:2]:
                with contextlib.suppress(OSError):
                    return Path(f"/proc/{pid}/comm").read_text() == "systemd\n" and pid
            return None

        machine = Machine(until(init))
        until(lambda: machine.sh("systemctl is-active booted.target", False).returncode == 0)
        return machine

    return boot


def test_the_daemons_unit_is_hardened():
    analyze = [program("systemd-analyze"), "security", "--offline=true"]
    report = subprocess.check_output([*analyze, CHECKOUT / "systemd/prefetchd.service"], text=True)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


@pytest.mark.root
def test_the_units_install_run_reload_and_restart(juicefs, home, wheel, boot):
    write(juicefs.origin / "t.lance", fragments=2)
    write(home / "origin/t.lance")
    machine = boot(juicefs.attach().path)
    (installer,) = wheel.parents[1].glob("lib/*/site-packages/prefetchd/systemd/install.sh")
    machine.sh(f"bash {installer}")
    machine.write(
        "/etc/prefetchd/mounts/a.conf",
        "ORIGIN=/work/origin\nMOUNTPOINT=/mnt/a\nOPTIONS=--cache-size 1GiB\n",
    )
    verify = (
        "systemd-analyze verify --recursive-errors=no prefetchd.service prefetchd-mount@a.service"
    )
    assert machine.sh(f"{verify} 2>&1") == ""

    # The filter makes the confined daemon run pylance too.
    config = toml(juicefs.policy(where="id < 50") | {"tables.cached": {"path": "/mnt/a/t.lance"}})
    machine.write("/etc/prefetchd/prefetchd.toml", config)
    machine.sh("systemctl reload prefetchd; systemctl start prefetchd-mount@a")
    for name in ("t", "cached"):
        assert machine.sh(f"prefetchd wait {name} --timeout 60s --require-verified --hold j") == "1"
    assert machine.sh(f"stat -c %U /proc/{machine.main_pid('prefetchd')}") == "prefetchd"

    assert_a_third_user_gets_a_view(machine)

    machine.sh(f"bash {installer}")
    assert machine.sh("cat /etc/prefetchd/prefetchd.toml") == config.strip()
    machine.write("/etc/prefetchd/conf.d/bad.toml", "nonsense")
    assert machine.sh("systemctl reload prefetchd", check=False).returncode
    machine.sh("systemctl is-active prefetchd; rm /etc/prefetchd/conf.d/bad.toml")

    machine.restarts_after("prefetchd-mount@a", "KILL")
    assert machine.sh("prefetchd wait cached --timeout 60s; ls /mnt/a") == "1\nt.lance"

    machine.sh("mkdir /etc/systemd/system/prefetchd.service.d")
    machine.write(
        "/etc/systemd/system/prefetchd.service.d/quick.conf", "[Service]\nWatchdogSec=3\n"
    )
    machine.sh("mkdir /mnt/bound; mount --bind /run/prefetchd /mnt/bound")  # as a container does
    machine.sh("systemctl daemon-reload; systemctl restart prefetchd; sleep 5")
    machine.sh("prefetchd status --socket /mnt/bound/control.sock")
    assert machine.sh("systemctl show -P NRestarts prefetchd") == "0"
    machine.restarts_after("prefetchd", "STOP")
    assert len(json.loads(machine.sh("prefetchd status t --json"))["tables"][0]["holds"]) == 1

    machine.sh("systemctl stop prefetchd prefetchd-mount@a")
    assert "/mnt/a" not in machine.sh("cat /proc/1/mountinfo")
    with ThreadPoolExecutor(1) as thread:  # which ends in the machine's network namespace
        thread.submit(mount_a_bucket, machine).result()


def assert_a_third_user_gets_a_view(machine):
    """The mount is root's, and the daemon is prefetchd's."""
    job = "import os, lance; path = os.environ['PREFETCHD_PATH']; print(path)\n"
    job += "print([os.lstat(own.path).st_nlink for own in os.scandir(path + '/data')])\n"
    job += "print(lance.dataset(path).to_table().num_rows)"
    python = Path(machine.sh("readlink /usr/local/bin/prefetchd")).with_name("python")
    as_user = "setpriv --reuid 4242 --regid 4242 --clear-groups"
    said = machine.sh(f'{as_user} prefetchd exec cached --wait -- {python} -c "{job}"')
    assert re.fullmatch(r"/var/cache/prefetchd/a/views/\w+/view/t.lance\n\[2\]\n100", said)
    assert machine.sh(f"{as_user} ls /var/cache/prefetchd/a/views", check=False).returncode


def mount_a_bucket(machine):
    with open(f"/proc/{machine.init}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    with s3.server() as server:
        server.put_exactly("train/f")
        options = "OPTIONS=--gid prefetchd --umask 027"
        machine.write(
            "/etc/prefetchd/mounts/b.conf",
            f"ORIGIN=s3://lake/train\nMOUNTPOINT=/mnt/b\n{options}\n",
        )
        machine.sh("install -m 600 /dev/null /etc/prefetchd/mounts/b.credentials")
        keys = "".join(f"{name}={value}\r\n" for name, value in s3.variables(server).items())
        machine.write("/etc/prefetchd/mounts/b.credentials", keys)
        machine.sh("systemctl start prefetchd-mount@b")
        as_daemon = "setpriv --reuid prefetchd --regid prefetchd --clear-groups"
        assert machine.sh(f"{as_daemon} ls /mnt/b") == "f"
        assert machine.sh(
            "setpriv --reuid 4242 --regid 4242 --clear-groups ls /mnt/b", False
        ).returncode
        assert s3.SECRET not in machine.sh(
            "systemctl show prefetchd-mount@b; cat /proc/1/mountinfo"
        )
        machine.sh("systemctl stop prefetchd-mount@b")
