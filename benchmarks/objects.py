"""Serves a directory's files over HTTP with sendfile.

On two cores, the WebDAV store that the tests use takes a whole one at the link's speed.
"""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple


class Objects(NamedTuple):
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def object_server(directory: Path) -> Iterator[Objects]:
    argv = [sys.executable, "-P", __file__]
    with subprocess.Popen(argv, cwd=directory, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield Objects(int(process.stdout.readline()), process.pid)
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path = os.path.normpath(self.path).lstrip("/")
        if not os.path.isfile(path):
            self.send_error(404)
            return
        size = os.path.getsize(path)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, last = (
            (int(asked[1]), min(int(asked[2] or size), size - 1)) if asked else (0, size - 1)
        )
        self.send_response_only(206 if asked else 200)
        self.send_header("Content-Length", str(last + 1 - start))
        self.send_header("Content-Range", f"bytes {start}-{last}/{size}")
        self.end_headers()
        with open(path, "rb") as file:
            self.connection.sendfile(file, start, last + 1 - start)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_: object) -> None:
        """Mounts hang up on reads that they no longer want."""


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), _Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
