"""A WebDAV store on loopback, and real caching FUSE mounts of it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from .processes import (
    PREFETCHD,
    assert_marked_root,
    clean_environment,
    family,
    free_port,
    program,
    require,
    running,
    send,
    skip_if_quick,
)


def mount_line(path):
    """The mountinfo line of the mount at exactly `path`. Works when it is hung or dead."""
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", str(path))
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    return next((line for line in reversed(lines) if line.split(" ")[4] == escaped), None)


def require_fuse():
    skip_if_quick()
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "/dev/fuse is not usable")
    program("fusermount3")


def unmount(path):
    """Detach lazily, which also works on a hung or dead mount."""
    if mount_line(path):
        subprocess.run(["fusermount3", "-uz", str(path)], capture_output=True, timeout=30)


def drop_page_cache(root):
    """Evict the files under `root` from the kernel's cache; the mount's own cache stays."""
    for path in Path(root).rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                fd = os.open(path, os.O_RDONLY)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(fd)


@contextlib.contextmanager
def scratch():
    """A short path that other users can enter. It is never deleted through a mount."""
    path = Path(tempfile.mkdtemp(prefix="pfd-")).resolve()
    path.chmod(0o755)
    try:
        yield path
    finally:
        for point in re.findall(
            rf" ({path}/\S*prefetchd-job-\S+) ", Path("/proc/self/mountinfo").read_text()
        ):
            unmount(point)  # of a job that was killed
        if str(path) not in Path("/proc/self/mountinfo").read_text():
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def small_disk(size):
    assert_marked_root("a small disk")
    with scratch() as path:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", path], check=True)
        try:
            yield path
        finally:
            subprocess.run(["umount", "-l", path], check=True)


@dataclasses.dataclass
class Store:
    port: int
    directory: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def store():
    skip_if_quick()

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with scratch() as work:
        port = free_port()
        (work / "data").mkdir()
        # Debian's first: JuiceFS's uploads hang on rclone 1.73's server.
        server = shutil.which("/usr/bin/rclone") or program("rclone")
        argv = [server, "serve", "webdav", work / "data", "--addr", f"127.0.0.1:{port}"]
        argv += ["--dir-cache-time", "0", "--buffer-size", "0", "--no-checksum"]
        with running(argv, work / "log", listening, env=clean_environment(work)):
            yield Store(port, work / "data")


@dataclasses.dataclass
class Mount:
    path: Path
    cache_dir: Path
    log: Path
    process: subprocess.Popen

    def pids(self):
        """JuiceFS has two processes: a supervisor, then the server that it restarts."""
        return family(self.process.pid) if self.process.poll() is None else []

    def send_signal(self, number):
        send(self.pids(), number)


@contextlib.contextmanager
def mounted(command, at=None, cache=None, env=None, **options):
    """Runs `command(mountpoint, cache directory)`. Both are new unless given."""
    require_fuse()
    with scratch() as work:
        point, cache = at or work / "mnt", cache or work / "cache"
        before = mount_line(point)
        if not before:
            point.mkdir(exist_ok=True)

        def answering():
            line = mount_line(point)  # a dead one may be cleared away between the two looks
            return line and os.path.ismount(point) and os.path.isdir(point) and mount_line(point)

        if "--allow-other" in (argv := command(point, cache)):
            assert_marked_root("--allow-other")
        try:
            options["env"] = clean_environment(work) | (env or {})
            with running(argv, work / "log", answering, **options) as process:
                yield Mount(point, cache, work / "log", process)
        finally:
            unmount(point)  # after the kill, so that a stopped server cannot block it


@contextlib.contextmanager
def juicefs_volume(endpoint, *options, name=None):
    """Formats a volume with SQLite metadata and yields its metadata URL."""
    with scratch() as work:
        url = f"sqlite3://{work}/meta.db"
        argv = [program("juicefs"), "--no-agent", "format", "--storage", "webdav"]
        argv += ["--trash-days", "0", "--bucket", f"{endpoint.url}/", *options]
        argv += [url, name or f"jfs-{os.urandom(4).hex()}"]
        done = subprocess.run(argv, env=clean_environment(work), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        yield url


@contextlib.contextmanager
def juicefs_mount(volume, endpoint, *options, **places):
    def command(point, cache):
        argv = [program("juicefs"), "--no-agent", "mount", "--no-usage-report", "--no-syslog"]
        argv += ["--backup-meta", "0", "--metrics", "127.0.0.1:0", "--log", "/dev/stderr"]
        argv += ["--bucket", f"{endpoint.url}/", "--cache-dir", cache]
        return [*argv, "--free-space-ratio", "0.01", *options, volume, point]

    name = ".jfs.config" if "--prefix-internal" in options else ".config"
    with contextlib.ExitStack() as after, mounted(command, **places) as mount:
        config = json.loads((mount.path / name).read_text())
        for key in ("CommPath", "StatePath"):  # a killed JuiceFS leaves these behind
            if config.get(key):
                after.callback(Path(config[key]).unlink, missing_ok=True)
        yield mount


def juicefs_warmup(*words):
    subprocess.run(
        [program("juicefs"), "--no-agent", "warmup", *words], check=True, capture_output=True
    )


def rclone_mount(endpoint, *options, **places):
    """A caching mount. Later options override the first ones."""

    def command(point, cache):
        argv = [program("rclone"), "mount", ":webdav:", point, "--webdav-url", endpoint.url]
        argv += ["--cache-dir", cache, "--vfs-cache-mode", "full", "--dir-cache-time", "1s"]
        return [*argv, *options]

    return mounted(command, **places)


def bucket_mount(endpoint, *options):
    """A mount with no cache that asks the store for 1 MiB at a time."""
    exact = ["--vfs-read-chunk-size", "1M", "--vfs-read-chunk-size-limit", "1M"]
    return rclone_mount(endpoint, "--vfs-cache-mode", "off", "--buffer-size", "0", *exact, *options)


def stats(point):
    return json.loads(os.getxattr(point, "user.prefetchd.stats"))


def builtin_mount(origin, *options, **places):
    def command(point, cache):
        return [PREFETCHD, "mount", origin, point, "--cache-dir", cache, *options]

    return mounted(command, **places)
