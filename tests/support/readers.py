"""A job that scans a table and takes from it, in a process of its own."""

import hashlib
import os
import random

import lance

from .forks import FORKS


def _read(result, path, columns, reference, env):
    os.environ.update(env)
    table, digest = lance.dataset(path, version=reference), hashlib.sha1()
    picked = random.Random(1).sample(range(table.count_rows()), min(table.count_rows(), 50))
    digest.update(repr(table.take(picked, columns).to_pydict()).encode())
    for batch in table.to_batches(columns, batch_size=1024):
        digest.update(batch.serialize())
    result.send(f"{table.version} {digest.hexdigest()}")
    os._exit(0)


def start(*arguments):
    result, theirs = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=_read, args=(theirs, *arguments), daemon=True)
    with theirs:
        process.start()
    process.result = result
    return process


def reading(process, limit=30):
    """The version that a reader opened and a digest of its rows, or None if it is still blocked."""
    if not process.result.poll(limit):
        return None
    output = process.result.recv()
    process.join()
    return output
