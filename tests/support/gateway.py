"""An HTTP stand-in in front of the S3 server, which a test can have delay, refuse or alter."""

import contextlib
import dataclasses
import http.client
import http.server
import threading
from urllib.parse import parse_qs, unquote, urlsplit

_HOP = {"connection", "transfer-encoding", "content-length", "server", "date"}


@dataclasses.dataclass
class Answer:
    status: int
    headers: dict = dataclasses.field(default_factory=dict)  # with names in lower case
    body: bytes = b""
    length: int | None = None  # to announce, if not the body's


def refusal(status, code, message="No", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Answer(status, {name.replace("_", "-"): own for name, own in headers.items()}, body)


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict  # with names in lower case
    body: bytes
    upstream: int

    @property
    def query(self):
        return {name: own[0] for name, own in parse_qs(urlsplit(self.target).query).items()}

    @property
    def is_listing(self):
        return "list-type" in self.query

    @property
    def key(self):
        """Or a listing's prefix."""
        path = unquote(urlsplit(self.target).path)[1:]
        return self.query.get("prefix", "") if self.is_listing else path.partition("/")[2]

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as link:
            link.request(self.method, self.target, self.body or None, self.headers)
            got = link.getresponse()
            headers = {name.lower(): value for name, value in got.getheaders()}
            length = int(headers.get("content-length", 0)) if self.method == "HEAD" else None
            return Answer(got.status, headers, got.read(), length)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        gateway, headers = self.server, {k.lower(): v for k, v in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body, gateway.upstream)
        gateway.requests.append(request)
        if (answer := gateway.rule(request)) is None:
            self.close_connection = True
            return
        self.send_response(answer.status)
        for name in answer.headers.keys() - _HOP:
            self.send_header(name, answer.headers[name])
        length = len(answer.body) if answer.length is None else answer.length
        self.send_header("content-length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)
            self.close_connection |= length != len(answer.body)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


class Gateway(http.server.ThreadingHTTPServer):
    """`rule` gives each request's answer, or None to drop its connection."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_port
        self.url, self.rule, self.requests = f"http://127.0.0.1:{self.port}", Request.forward, []

    def handle_error(self, request, address):
        pass  # a client that has gone


@contextlib.contextmanager
def gateway(upstream=None):
    with Gateway(upstream and upstream.port) as own:
        threading.Thread(target=own.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield own
        finally:
            own.shutdown()
