"""An S3 server on loopback, and clients that can reach nothing else."""

import contextlib
import dataclasses
import importlib.util
import socket
import subprocess
from pathlib import Path
from urllib.parse import quote

from obstore.store import S3Store

from .forks import FORKS
from .mounts import mounted
from .processes import program, skip_if_quick

BUCKET, KEY, SECRET = "lake", "test-key", "test-secret-0123"
NEXT_KEY, NEXT_SECRET = "next-key", "next-secret-4567"  # for a rotation


def variables(endpoint):
    """What Lance and prefetchd read. `endpoint` is the server, or a proxy in front of it."""
    return {
        "AWS_ENDPOINT": endpoint.url,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def storage_options(endpoint):
    return {name.lower(): value for name, value in list(variables(endpoint).items())[:5]}


@dataclasses.dataclass
class Server:
    port: int
    pid: int = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self):
        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        return S3Store(BUCKET, endpoint=self.url, client_options={"allow_http": True}, **keys)

    def make_bucket(self, name):
        self._put(name)

    def put_exactly(self, key):
        """An empty object with a key that obstore would refuse or tidy."""
        self._put(f"{BUCKET}/{quote(key)}")

    def _put(self, path):
        argv = [program("curl"), "-sSf", "--noproxy", "*", "-X", "PUT", "--data-binary", ""]
        argv += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        argv += [
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            f"{self.url}/{path}",
        ]
        subprocess.run(argv, check=True)

    def upload(self, directory, prefix):
        client = self.client()
        for path in Path(directory).rglob("*"):
            if path.is_file():
                client.put(f"{prefix}/{path.relative_to(directory)}", path)


def _serve(listener):
    from .s3_server import serve

    serve(listener, BUCKET, {KEY: SECRET, NEXT_KEY: NEXT_SECRET})


@contextlib.contextmanager
def server():
    """A process of its own, with one empty bucket."""
    skip_if_quick()
    assert importlib.util.find_spec("moto"), "moto is not installed: run scripts/setup --test"
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port = listener.getsockname()[1]
        (process := FORKS.Process(target=_serve, args=(listener,), daemon=True)).start()
    try:
        assert Server(port).client().list().collect() == []
        yield Server(port, process.pid)
    finally:
        process.kill()
        process.join()


def s3fs_mount(endpoint):
    def command(point, cache):
        (keys := point.parent / "keys").write_text(f"{KEY}:{SECRET}")
        keys.chmod(0o600)
        options = f"url={endpoint.url},endpoint=us-east-1,passwd_file={keys},use_cache={cache}"
        return [program("s3fs"), BUCKET, point, "-f", "-o", f"{options},use_path_request_style"]

    return mounted(command)
