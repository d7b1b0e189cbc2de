"""Tables that are opened by name, or that were written through a bucket's URL."""

import subprocess
import sys

import lance
import lance.namespace
from lance_namespace import CreateNamespaceRequest

from ..support import mounts, s3
from ..support.commands import daemon, run, run_json
from ..support.processes import until
from ..support.sites import rows

_BY_NAME = """
import sys, lance, lance.namespace
database = lance.namespace.DirectoryNamespace(root=sys.argv[1])
assert lance.dataset(namespace_client=database, table_id=["team", "clips"]).to_table().num_rows == 9
"""


def test_a_table_is_opened_by_name_with_the_store_frozen(site):
    def create(name):
        return lance.write_dataset(rows(9), namespace_client=database, table_id=["team", name])

    def assert_opens():
        mounts.drop_page_cache(site.path / "db")
        with site.proxy.frozen(limit=60):
            subprocess.run(
                [sys.executable, "-c", _BY_NAME, site.path / "db"], check=True, timeout=30
            )

    database = lance.namespace.DirectoryNamespace(root=str(site.origin / "db"))
    database.create_namespace(CreateNamespaceRequest(id=["team"]))
    create("clips")
    (table,) = site.attach().path.glob("db/*clips")
    assert any("__manifest/data" in file["path"] for file in run_json("plan", table)["files"])
    with daemon({"tables.t": {"path": table}}) as d:
        before = d.wait() and d.status()["planned_bytes"]
        assert_opens()
        create("more")
        until(lambda: (now := d.status())["verified"] and now["planned_bytes"] != before)
        assert_opens()


def test_a_clone_that_names_a_bucket_is_warmed_and_never_verified(home):
    with s3.server() as server:
        options = s3.storage_options(server)
        source = lance.write_dataset(rows(9), "s3://lake/source", storage_options=options)
        source.shallow_clone("s3://lake/clone", 1, storage_options=options)
        client = server.client()
        for key in (found["path"] for found in client.list().collect()):
            (home / key).parent.mkdir(parents=True, exist_ok=True)
            (home / key).write_bytes(client.get(key).bytes())
    mapping = ["--map-base", f"s3://lake={home}"]
    done = run("warm", home / "clone", *mapping)
    assert "s3://lake/source" in done.stderr and "the job must" in done.stderr
    run("warm", home / "clone", *mapping, "--require-verified", code=1)
    run("warm", home / "source", *mapping, "--require-verified")
