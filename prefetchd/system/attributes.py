"""The extended attributes through which the mount tells others about itself.

This module is the whole contract with the daemon, and imports nothing of the mount.
"""

import json
import os
from typing import Any

PREFIX = "user.prefetchd."
# On any file or directory: a JSON object of the mount's settings and counters.
STATS = "user.prefetchd.stats"
# Among those. It rises with each change to this contract, since both ends must be of one release.
PROTOCOL = 2
# On a directory: lists it at the origin, however long that takes, and is then empty. The same
# thread's next listing gives those names, and never ones that the mount merely remembers.
LIST = "user.prefetchd.list"
# The same for only the names that sort first, if that saves requests. It is empty if those are all.
LIST_FIRST = "user.prefetchd.first"
# On a directory, followed by `.NAME`: looks that up in the same way. It is ENOENT, or a file's KEY,
# or else empty. Unlike a stat, it holds no lock of the kernel's that a job's listing would need.
LOOK = "user.prefetchd.look"
# The same for a name that cannot be a directory's, which saves a bucket's listing.
LOOK_FILE = "user.prefetchd.file"
# On a file, followed by `.FIRST.COUNT`: one byte for each of those blocks, 1 if it is cached.
# Asking counts as a use of the blocks.
CACHED = "user.prefetchd.held"
MOST_BLOCKS = 16384
# On a file: its KEY if all of its kept blocks are cached, and else empty.
COMPLETE = "user.prefetchd.complete"
# The same, but each block is read and must pass its checksums.
CHECKED = "user.prefetchd.checked"
# On a file, followed by `.FIRST.COUNT`: fetches those blocks, if there is room, and is then empty.
# Unlike a read, it takes none of the few slots that the kernel has for a mount's reads.
FETCH = "user.prefetchd.fetch"
# On a directory: a JSON object of its files, each with recent reads of blocks that nobody keeps,
# as a start, a stop and a time.
UNKEPT_READS = "user.prefetchd.unkept"
# On a file: the name by which its blocks are kept. To keep blocks, connect to the abstract socket
# that the statistics name as `keep_socket`. Each line sent is a JSON object of such names, each
# with all the byte ranges to keep of that file, and is answered with an empty line.
#
# A line that is a JSON array is about a view, and is answered with an object.
# That has an "error" if it failed.
#   ["make", UID]                              a view for that user; the answer has its "directory"
#   ["write", DIRECTORY, [NAME, BASE64, LAST]] a small file, in one piece or several
#   ["point", DIRECTORY, {NAME: PATH}]         symbolic links into the mount
#   ["link", DIRECTORY, {NAME: [PATH, FILES]}] what the cache must hold before it takes their place
# FILES is {INNER: [KEY, SIZE, RANGES]}, for a directory's files, or with an empty INNER for a file.
KEY = "user.prefetchd.key"
MOST_KEEP_BYTES = 16 << 20  # in one line


def stats(path: str) -> dict[str, Any]:
    return dict(json.loads(os.getxattr(path, STATS)))
