"""Runs the manual's torchrun example as it is typed there. The tests have no PyTorch."""

import os
import re
import subprocess
import sys

import lance

from tests.support import jobs, mounts
from tests.support.install import CHECKOUT

from .report import table
from .warming import fragment, prepared


def manual(runs: int) -> None:
    page, rows = (CHECKOUT / "docs/training.md").read_text(), []
    script, command = re.search(
        r"```python\n(# train.py.*?)```.*?```sh\n(.*?)```", page, re.S
    ).groups()
    with prepared("bucket", fragments=0) as lake:
        for name, count in (("train", 4), ("val", 1)):
            for number in range(count):
                url = f"s3://lake/{name}.lance"
                lance.write_dataset(fragment(number, 2000), url, mode="append", **lake.writing)
        for way, env in (("FUSE", {}), ("no FUSE", jobs.without_fuse(lake.home))):
            with mounts.scratch() as work:
                (work / "train.py").write_text(script)
                env |= {"PREFETCHD_CACHE_DIR": str(work / "cache"), "PET_LOCAL_ADDR": "127.0.0.1"}
                env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), lake.env["PATH"]])
                options = {"cwd": work, "env": lake.env | env, "stdout": subprocess.PIPE}
                counts = [lake.proxy.counters()]
                with subprocess.Popen(command, shell=True, **options) as job:
                    counts += (lake.proxy.counters() for line in job.stdout if line[:5] == b"epoch")
                start, first, second = counts
                assert job.returncode == 0 and (second - first).requests == 0
                rows.append([way, (first - start).requests, (second - first).requests])
    table("Requests of the manual's torchrun example", ["With", "Epoch 1", "Epoch 2"], rows)
