"""A job's own mount. Its arguments: a mount point, a cache, its size or 0, and the tables.

It sends one byte on its stdin, which is a socket, once it is mounted, and ends when that closes.
Its warnings go to stderr.
"""

import contextlib
import logging
import os
import sys
import threading
from typing import NoReturn

from ..system.launch import LOGGED, ignore_notices

_REVALIDATE_SECONDS = 60.0  # a job's version never changes


def main() -> NoReturn:
    ignore_notices()
    from ..errors import PrefetchError

    try:
        _serve(*sys.argv[1:])
    except (PrefetchError, ImportError, OSError) as error:
        print(" ".join(str(error).split()), file=sys.stderr, flush=True)
        os._exit(error.exit_code if isinstance(error, PrefetchError) else 1)
    os._exit(0)  # threads may be stuck in the origin


def _serve(point: str, cache_dir: str, cache_size: str, *tables: str) -> None:
    import trio

    from ..cache import Cache
    from . import mountpoint
    from .buckets import Buckets
    from .objects import Owner
    from .session import Session
    from .tree import Freshness

    async def serve() -> None:
        async with session.mounted():
            with contextlib.suppress(OSError):  # the job has gone already
                os.write(0, b"\n")
                os.set_blocking(2, False)  # whoever reads it may be stopped
                logging.basicConfig(format=f"{LOGGED}%(message)s")
                logging.raiseExceptions = False
                threading.Thread(target=origin.connect, daemon=True).start()
                while True:
                    await trio.lowlevel.wait_readable(0)
                    if not os.read(0, 4096):
                        break

    mountpoint.require_fuse()
    mountpoint.clear(point, quietly=True)
    cache = Cache(cache_dir, int(cache_size) or None)
    owner = Owner(os.geteuid(), os.getegid(), 0o077)
    origin = Buckets(tables, owner)
    session = Session(point, origin, origin.look((), None), cache, Freshness(_REVALIDATE_SECONDS))
    trio.run(serve)
    with contextlib.suppress(OSError):
        os.rmdir(point)
        cache.sweep()  # in case the process that would do so was killed
    cache.close()
