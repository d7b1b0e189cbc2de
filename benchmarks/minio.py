"""A MinIO server on loopback. The tests' S3 server is too slow to measure against."""

import contextlib
import http.client
from collections.abc import Iterator

from tests.support import lakes
from tests.support.mounts import scratch
from tests.support.processes import clean_environment, free_port, program, running
from tests.support.s3 import BUCKET, KEY, SECRET, Server


@contextlib.contextmanager
def _server() -> Iterator[Server]:
    def is_ready() -> bool:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
            try:
                link.request("GET", "/minio/health/cluster")
                return link.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    with scratch() as work:
        port = free_port()
        (work / "data" / BUCKET).mkdir(parents=True)
        env = clean_environment(work) | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        argv = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        with running([*argv, work / "data"], work / "log", is_ready, env=env) as process:
            yield Server(port, process.pid)


def lake() -> contextlib.AbstractContextManager[lakes.Lake]:
    return lakes.lake(_server)
