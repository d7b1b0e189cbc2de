"""A MinIO server on loopback, and clients that can reach nothing else."""

import contextlib
import dataclasses
import http.client
import subprocess
from pathlib import Path
from urllib.parse import quote

from obstore.store import S3Store

from .mounts import mounted, scratch
from .processes import clean_environment, free_port, program, running, skip_if_quick

BUCKET, KEY, SECRET = "lake", "test-key", "test-secret-0123"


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


@contextlib.contextmanager
def minio():
    """With one empty bucket."""

    def is_ready():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
            try:
                link.request("GET", "/minio/health/cluster")
                return link.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    skip_if_quick()
    with scratch() as work:
        port = free_port()
        (work / "data" / BUCKET).mkdir(parents=True)
        env = clean_environment(work) | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        argv = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        with running([*argv, work / "data"], work / "log", is_ready, env=env) as process:
            yield Server(port, process.pid)


def s3fs_mount(endpoint):
    def command(point, cache):
        (keys := point.parent / "keys").write_text(f"{KEY}:{SECRET}")
        keys.chmod(0o600)
        options = f"url={endpoint.url},endpoint=us-east-1,passwd_file={keys},use_cache={cache}"
        return [program("s3fs"), BUCKET, point, "-f", "-o", f"{options},use_path_request_style"]

    return mounted(command)
