"""A command that waits under `exec`, so that a test can look at what it was given."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from .commands import finish, start
from .processes import family, send

_WAITING = 'echo "$LANCE_IO_THREADS $PREFETCHD_VERSION $PREFETCHD_PATH"; read _ || :'


def without_fuse(home):
    """Variables under which pyfuse3 is not installed, as after a plain `pip install`."""
    (hiding := home / "no-pyfuse3").mkdir(exist_ok=True)
    if not (file := hiding / "sitecustomize.py").exists():
        file.write_text("import sys\nsys.modules['pyfuse3'] = None\n")
    return {"PYTHONPATH": str(hiding)}


class Job:
    def __init__(self, *words, before=(), **options):
        argv = [*before, "exec", *words, "--", "sh", "-c", _WAITING]
        self.process = start(*argv, stdin=subprocess.PIPE, **options)
        line = self.process.stdout.readline()
        assert line, self.process.communicate()[1]
        threads, version, path = line.rstrip("\n").split(" ", 2)
        self.env = {"LANCE_IO_THREADS": threads} if threads else {}  # for a reader of its path
        self.version, self.path = int(version), path if "://" in path else Path(path)

    def helpers(self):
        """All processes of prefetchd's own, by their job."""
        found = {}
        for pid in family(self.process.pid):
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text()
                if "prefetchd.mount.job" in words:
                    found["mount"] = pid
                elif "prefetchd.worker" in words:
                    found["worker"] = pid
                elif "\0exec\0" in words:
                    found["attendant" if "exec" in found else "exec"] = pid
        return found

    def cold_names(self):
        """The names in its view that still lead into a mount."""
        assert is_view(self.path)
        claim, cold = self.path.parents[1], []
        for directory, directories, files in os.walk(self.path):
            for name in (*directories, *files):
                with contextlib.suppress(OSError):  # no link, or no longer
                    if not Path(os.readlink(f"{directory}/{name}")).is_relative_to(claim):
                        cold.append(name)
        return cold

    def kill_helpers(self):
        send(self.helpers().values(), signal.SIGKILL)

    def end(self, code=0):
        """What was said on stderr."""
        return finish(self.process, code).stderr


def command_lines(pid):
    return [Path(f"/proc/{own}/cmdline").read_text() for own in family(pid)]


def is_view(path):
    return Path(path).parent.name == "view"


@contextlib.contextmanager
def job(*words, **options):
    own = Job(*words, **options)
    try:
        yield own
    finally:
        if not own.process.stdout.closed:
            own.end(code=None)
