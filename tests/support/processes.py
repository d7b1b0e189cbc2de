"""Starting, finding and ending the processes that a test owns."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

# The environment's own scripts come last, so that a `juicefs` on PATH is preferred.
_OWN = [f"{sys.prefix}/{place}" for place in ("bin", "conda/bin", "azurite/node_modules/.bin")]
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], *_OWN, "/usr/sbin"])
PREFETCHD = str(Path(sys.executable).with_name("prefetchd"))
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}  # options for subprocess


def require(condition, reason):
    """Skip on a laptop that lacks a prerequisite; fail in CI."""
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(f"CI lacks a prerequisite: {reason}")
        pytest.skip(reason)


def assert_marked_root(what):
    """Fails for root too, so that a missing mark shows wherever the test is written."""
    assert not os.environ.get("PREFETCHD_UNMARKED_TEST"), f"{what} needs @pytest.mark.root"


def skip_if_quick():
    if os.environ.get("PREFETCHD_QUICK_TESTS"):
        pytest.skip("--quick leaves out what needs a mount")


def program(name):
    found = shutil.which(name, path=SEARCH_PATH)
    require(found, f"{name} is not installed")
    return found


def until(condition, what="the condition", limit=60):
    """The first true value of `condition()`. The limit only tells blocked from done."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return value


@functools.cache
def _closed():
    (closed := socket.socket()).bind(("127.0.0.1", 0))
    atexit.register(closed.close)
    return closed.getsockname()[1]


def no_sign_in():
    """Points all that a client without keys would ask at a closed local port."""
    host = f"127.0.0.1:{_closed()}"
    urls = ["AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AZURE_MSI_ENDPOINT"]
    urls += [f"AWS_ENDPOINT_URL_{service}" for service in ("STS", "SSO", "SSO_OIDC")]
    hosts = ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"]
    return (
        dict.fromkeys([*urls, "AZURE_AUTHORITY_HOST"], f"http://{host}")
        | dict.fromkeys(hosts, host)
        | {"AWS_EC2_METADATA_DISABLED": "true"}
    )


def clean_environment(home):
    """No credentials, proxies or config files of the user's."""
    return {"PATH": SEARCH_PATH, "HOME": str(home)} | no_sign_in()


def _own_ports():
    """Ports below those that the kernel hands out, from ranges that no other test process has."""
    with contextlib.ExitStack() as claims:
        for first in range(20_000, 32_000, 20):
            with contextlib.suppress(OSError):
                claim = claims.enter_context(socket.socket(socket.AF_UNIX))
                claim.bind(f"\0prefetchd-tests-ports-{first}")
                yield from range(first, first + 20)


_PORTS = _own_ports()


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def family(pid):
    """A process and its descendants, parents first."""
    found = [pid]
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in children.read_text().split():
                    found += family(int(child))
    return found


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def running(argv, log, ready, **options):
    """Runs `argv` from the time `ready()` is true, then kills it and its descendants."""
    with log.open("ab") as out:
        process = subprocess.Popen(
            [str(word) for word in argv],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            **options,
        )

    def started():
        assert process.poll() is None, f"{argv[0]} ended:\n{log.read_text()[-2000:]}"
        return ready()

    try:
        until(started, f"{argv[0]} to start")
        yield process
    finally:
        if process.poll() is None:
            send(family(process.pid), signal.SIGKILL)
        # One that is stuck on a hung mount goes when that mount does.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
