"""A directory as a slow, read-only S3 bucket on loopback, so that the demo needs no store."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

NAME = "demo"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root: Path, latency: float, rate: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self._latency, self._rate = root, latency, rate
        self._lock, self._free_at = threading.Lock(), 0.0

    def files(self) -> dict[str, Path]:
        found = (path for path in sorted(self.root.rglob("*")) if path.is_file())
        return {str(path.relative_to(self.root)): path for path in found}

    def delay(self, size: int) -> None:
        with self._lock:
            start = max(self._free_at, time.monotonic())
            self._free_at = done_at = start + size / self._rate
        time.sleep(max(done_at - time.monotonic(), 0) + self._latency)

    def handle_error(self, *_: object) -> None:
        """Clients hang up on what they no longer want."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_GET(self) -> None:
        url, files = urlsplit(self.path), self.server.files()
        query, key = dict(parse_qsl(url.query)), unquote(url.path).removeprefix(f"/{NAME}/")
        if "list-type" in query:
            self._send(200, _listing(files, query.get("prefix", ""), "delimiter" in query), {})
        elif key in files:
            self._send_object(files[key])
        else:
            self._send(404, b"", {})

    do_HEAD = do_GET

    def _send_object(self, path: Path) -> None:
        found = path.stat()
        headers = {"ETag": _etag(found), "Last-Modified": formatdate(found.st_mtime, usegmt=True)}
        start, stop = 0, found.st_size
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{found.st_size}"
        with path.open("rb") as file:
            self._send(206 if asked else 200, os.pread(file.fileno(), stop - start, start), headers)

    def _send(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        sent = b"" if self.command == "HEAD" else body
        self.server.delay(len(sent))
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)


def _etag(found: os.stat_result) -> str:
    return f'"{found.st_mtime_ns:x}"'


def _listing(files: dict[str, Path], prefix: str, is_shallow: bool) -> bytes:
    objects, directories = [], set()
    for key in (key for key in files if key.startswith(prefix)):
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if is_shallow and slash:
            directories.add(f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix>")
            continue
        found = files[key].stat()
        modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.st_mtime))
        objects.append(
            f"<Contents><Key>{escape(key)}</Key><Size>{found.st_size}</Size>"
            f"<LastModified>{modified}</LastModified><ETag>{_etag(found)}</ETag></Contents>"
        )
    entries = [*objects, *(f"{own}</CommonPrefixes>" for own in sorted(directories))]
    return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


@contextlib.contextmanager
def serving(root: Path, latency: float, rate: int) -> Iterator[dict[str, str]]:
    """Yields an environment in which a client reaches it, and no other store."""
    with _Server(root, latency, rate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        others = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        try:
            yield others | {
                "AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": NAME,
                "AWS_SECRET_ACCESS_KEY": NAME,
                "no_proxy": "127.0.0.1",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
