import os
import shutil
import subprocess
import sys
from unittest import mock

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
def cloud(server, tmp_path_factory):
    """The variables name the store, and no keys. Any other host is behind a closed proxy."""
    home = tmp_path_factory.getbasetemp() / "signed-in"  # botocore keeps the first that it sees
    shutil.rmtree(home, ignore_errors=True)
    (home / ".aws").mkdir(parents=True)
    with gateway(server) as store, gateway() as service:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            del os.environ[name]
        os.environ.update(
            HOME=str(home),
            AWS_ENDPOINT=store.url,
            GOOGLE_BASE_URL=store.url,
            AZURE_STORAGE_ENDPOINT=store.url,
            https_proxy=os.environ["AWS_METADATA_ENDPOINT"],
            HTTPS_PROXY=os.environ["AWS_METADATA_ENDPOINT"],
        )
        yield Cloud(store, service)


def connect(url):
    """A bucket that retries nothing, so that only its client can mend a fault."""
    with mock.patch.dict(os.environ, OBJECT_STORE_CLIENT_MAX_RETRIES="0"):
        return Bucket(url, is_patient=False)


def read(bucket):
    return bytes(bucket.read("f", bucket.head("f"), 0, len(DATA)))


def fault_of(url):
    with pytest.raises(OSError) as caught:
        connect(url).head("f")
    assert "hush" not in str(caught.value) and s3.SECRET not in str(caught.value)
    return caught.value


def assert_lance_opens(url):
    """In a process of its own, since Lance reads some variables only once."""
    code = "import lance, sys; print(lance.dataset(sys.argv[1], version=1).to_table().num_rows)"
    done = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
