"""Serves moto's S3 over connections that stay open, to those who sign with the tests' key.

moto's own server closes each connection, loads all of AWS, and copies a whole object for each GET.
"""

import hashlib
import hmac
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote

import xmltodict
from moto.core.request import Request
from moto.s3.models import FakeKey
from moto.s3.responses import S3Response

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]*)/([^,]*), ?SignedHeaders=([^,]*), ?Signature=(\w*)"
)
_TURN = threading.Lock()  # in moto, a conditional PUT is not atomic

# Objects stay in memory, where `getvalue` shares the bytes.
os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = str(1 << 40)
FakeKey.value = property(lambda key: key._value_buffer._file.getvalue(), FakeKey.value.fset)
# S3 lists even a key that XML forbids.
xmltodict._validate_text = lambda text, _: text


def _ask_moto(method, target, headers, body):
    request = Request.from_primitives(method, f"http://127.0.0.1{target}", headers, body)
    request.environ["RAW_URI"] = target
    has_key = target.partition("?")[0][1:].partition("/")[2]
    answer = S3Response.key_dispatch if has_key else S3Response.bucket_dispatch
    with _TURN:
        return answer(request, request.raw_url, dict(request.headers))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def signature(self, secret, scope, names):
        path, _, query = self.path.partition("?")
        pairs = sorted((quote(k, ""), quote(v, "")) for k, v in parse_qsl(query, True))
        lines = [self.command, quote(unquote(path)), "&".join(map("=".join, pairs))]
        lines += [f"{name}:{self.headers.get(name, '').strip()}" for name in names.split(";")]
        lines += ["", names, self.headers.get("x-amz-content-sha256", "")]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        text = f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}"
        key = f"AWS4{secret}".encode()
        for part in (*scope.split("/"), text):
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex()

    def refusal(self):
        if self.headers.get("Authorization", "").removeprefix("Bearer ") in self.server.secrets:
            return None  # a stand-in for another cloud has checked the request
        if not (match := _AUTHORIZATION.fullmatch(self.headers.get("Authorization", ""))):
            return "AccessDenied"
        key, scope, names, signature = match.groups()
        if key not in self.server.secrets:
            return "InvalidAccessKeyId"
        if signature != self.signature(self.server.secrets[key], scope, names):
            return "SignatureDoesNotMatch"
        return None

    def answer(self):
        sent = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(sent) < size:
            raise ConnectionResetError
        if code := self.refusal():
            status, headers, body = 403, {}, f"<Error><Code>{code}</Code></Error>"
        else:
            status, headers, body = _ask_moto(self.command, self.path, self.headers, sent)
        body = body.encode() if isinstance(body, str) else body
        headers = {name.lower(): value for name, value in headers.items() if name != "status"}
        if self.command == "HEAD" or status in (204, 304):
            body = b""
        else:
            headers["content-length"] = len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # the client has gone
            self.close_connection = True


def serve(listener, bucket, secrets):
    """Never returns. `secrets` has the secret of each access key."""
    _ask_moto("PUT", f"/{bucket}", {}, b"")
    server = ThreadingHTTPServer(listener.getsockname(), _Handler, bind_and_activate=False)
    server.socket, server.secrets = listener, secrets
    server.serve_forever()


# moto loads much at its first requests. Each server that is forked from here is spared that.
for _method, _target in [("PUT", ""), ("GET", "?list-type=2"), ("GET", "/k"), ("DELETE", "")]:
    _ask_moto(_method, f"/first{_target}", {}, b"")
