"""An Azurite server on loopback, with one empty container."""

import base64
import contextlib
import email.utils
import hmac
import http.client
import socket

from .mounts import scratch
from .processes import clean_environment, free_port, program, running, skip_if_quick

ACCOUNT, KEY, CONTAINER = "tests", base64.b64encode(b"test-secret-0123").decode(), "lake"


def _create_container(port):
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    path = f"/{ACCOUNT}/{CONTAINER}"
    lines = [
        "PUT",
        *[""] * 11,
        *map(":".join, headers.items()),
        f"/{ACCOUNT}{path}",
        "restype:container",
    ]
    signature = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("PUT", f"{path}?restype=container", headers=headers)
        assert link.getresponse().status == 201


@contextlib.contextmanager
def azurite():
    """Yields the variables that Lance and prefetchd read."""

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    skip_if_quick()
    with scratch() as work:
        port = free_port()
        argv = [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
        argv += ["--location", work, "--disableTelemetry", "--skipApiVersionCheck"]
        env = clean_environment(work) | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
        with running(argv, work / "log", listening, env=env):
            _create_container(port)
            yield {
                "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
                "AZURE_STORAGE_ACCOUNT_KEY": KEY,
                "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
                "AZURE_ALLOW_HTTP": "true",
            }
