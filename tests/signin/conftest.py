import os
import subprocess
import sys

import lance
import pyarrow as pa
import pytest

from prefetchd.system.bucket import Bucket

from ..support import s3
from ..support.cloud import Cloud
from ..support.gateway import gateway

DATA = b"0123456789"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    lance.write_dataset(pa.table({"id": [1, 2, 3]}), table := tmp_path_factory.mktemp("table"))
    with s3.server() as server:
        for name in ("t.lance", "a b%20é.lance"):
            server.upload(table, name)
        server.client().put("f", DATA)
        yield server


@pytest.fixture
def cloud(server, tmp_path):
    """The variables name the store, and no keys. Any other host is behind a closed proxy."""
    with gateway(server) as store, gateway() as service:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            del os.environ[name]
        os.environ.update(
            HOME=str(tmp_path),
            AWS_ENDPOINT=store.url,
            GOOGLE_BASE_URL=store.url,
            AZURE_STORAGE_ENDPOINT=store.url,
            https_proxy=os.environ["AWS_METADATA_ENDPOINT"],
            HTTPS_PROXY=os.environ["AWS_METADATA_ENDPOINT"],
        )
        (tmp_path / ".aws").mkdir()
        yield Cloud(store, service)


def read(bucket):
    return bytes(bucket.read("f", bucket.head("f").etag, 0, len(DATA)))


def fault_of(url):
    with pytest.raises(OSError) as caught:
        Bucket(url, 1).head("f")
    assert "hush" not in str(caught.value) and s3.SECRET not in str(caught.value)
    return caught.value


def assert_lance_opens(url):
    """In a process of its own, since Lance reads some variables only once."""
    code = "import lance, sys; print(lance.dataset(sys.argv[1], version=1).to_table().num_rows)"
    done = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
