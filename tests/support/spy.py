"""A plain passthrough FUSE mount that counts what it is asked, and remembers missing names."""

import json
import os
import sys


def spy_mount(origin, latency=0.0, remember_missing=0.0, subtype="spy", **places):
    from .mounts import mounted

    def command(at, _):
        return [sys.executable, "-P", __file__, origin, at, latency, remember_missing, subtype]

    return mounted(command, **places)


def spied(mount):
    """most_reads and most_open at once, files open now, and missing names asked for."""
    return json.loads(os.getxattr(mount.path, "user.spy"))


def _serve(origin, point, latency, remember_missing, subtype):
    import pyfuse3
    import trio

    paths, inodes = {1: os.fsencode(origin)}, {}
    seen = {"reads": 0, "most_reads": 0, "open": 0, "most_open": 0, "missing": []}

    def count(what, change):
        seen[what] += change
        seen[f"most_{what}"] = max(seen[f"most_{what}"], seen[what])

    def attributes(path):
        reply, found = pyfuse3.EntryAttributes(), os.lstat(path)
        for name in ("st_mode", "st_size", "st_uid", "st_gid", "st_mtime_ns"):
            setattr(reply, name, getattr(found, name))
        reply.st_ino = 1 if path == paths[1] else inodes.setdefault(path, len(inodes) + 2)
        reply.entry_timeout = reply.attr_timeout = 0
        paths[reply.st_ino] = path
        return reply

    class Spy(pyfuse3.Operations):
        async def getattr(self, inode, ctx):
            try:
                return attributes(paths[inode])
            except OSError as error:
                raise pyfuse3.FUSEError(error.errno) from None

        async def lookup(self, parent, name, ctx):
            try:
                return attributes(paths[parent] + b"/" + name)
            except FileNotFoundError:
                seen["missing"] = [*seen["missing"][-20:], os.fsdecode(name)]
                absent = pyfuse3.EntryAttributes()
                absent.st_ino, absent.entry_timeout = 0, float(remember_missing)
                return absent

        async def opendir(self, inode, ctx):
            return inode

        async def readdir(self, inode, start, token):
            for at, name in enumerate(sorted(os.listdir(paths[inode]))[start:], start + 1):
                try:
                    entry = attributes(paths[inode] + b"/" + name)
                except FileNotFoundError:
                    continue
                if not pyfuse3.readdir_reply(token, name, entry, at):
                    return

        async def open(self, inode, flags, ctx):
            count("open", 1)
            return pyfuse3.FileInfo(fh=os.open(paths[inode], os.O_RDONLY), keep_cache=False)

        async def read(self, fd, offset, size):
            count("reads", 1)
            await trio.sleep(float(latency))
            count("reads", -1)
            return os.pread(fd, size, offset)

        async def release(self, fd):
            count("open", -1)
            os.close(fd)

        async def getxattr(self, inode, name, ctx):
            return json.dumps(seen).encode()

    pyfuse3.init(Spy(), point, {"ro", f"subtype={subtype}"})
    trio.run(pyfuse3.main)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
