"""The installed command, and a running daemon."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request

from prefetchd import PrefetchError
from prefetchd.control import client

from .mounts import scratch
from .processes import PREFETCHD, family, free_port, running, until

_PROGRESS = re.compile(
    r"^prefetchd: (\w+: [\d.]+ \w+ of [\d.]+ \w+(, [^;\n]* left)?|the warm has ended, .*)\n", re.M
)


def start(*words, env=None, command=PREFETCHD, **options):
    return subprocess.Popen(
        [command, *map(str, words)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        env={**os.environ, **(env or {})},
        cwd="/",
    )


def finish(process, code=0, limit=120, tracebacks=False):
    """Checks the exit code, unless `code` is None, and that there is no traceback."""
    try:
        stdout, stderr = process.communicate(timeout=limit)
    finally:
        process.kill()
    assert tracebacks or "Traceback" not in stderr, stderr
    assert code in (None, process.returncode), f"exit {process.returncode}: {stderr}"
    if "exec" in process.args and "--quiet" not in process.args:
        stderr = _PROGRESS.sub("", stderr)  # which comes or not with the machine's load
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*words, code=0, tracebacks=False, **options):
    return finish(start(*words, **options), code, tracebacks=tracebacks)


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


def toml(sections):
    """{"tables.a": {"path": p}} as TOML."""
    return "".join(
        f"[{name}]\n"
        + "".join(
            f"{k} = {json.dumps(v, default=str, ensure_ascii=False)}\n" for k, v in body.items()
        )
        for name, body in sections.items()
    )


def with_metrics(**more):
    return {"daemon": {"metrics": f"127.0.0.1:{free_port()}", **more}}


class Daemon:
    def __init__(self, home):
        self.home = home
        self.config = home / "prefetchd.toml"
        self.socket = home / "run" / "control.sock"
        self.log = home / "log"
        self.process = None

    def configure(self, sections):
        settings = {"socket": self.socket, "state_dir": self.home / "state", "poll": "100ms"}
        self.config.write_text(toml({**sections, "daemon": settings | sections.get("daemon", {})}))

    @contextlib.contextmanager
    def running(self, command=PREFETCHD, **options):
        def answers():
            with contextlib.suppress(PrefetchError):
                return self.tables() is not None

        argv = [command, "run", "--config", self.config]
        with running(argv, self.log, answers, cwd="/", **options) as self.process:
            try:
                yield self
            except BaseException:
                print(self.log.read_text())
                raise
        assert "Traceback" not in (log := self.log.read_text()), log

    def run(self, *words, **options):
        return run(*words, "--socket", self.socket, **options)

    def start(self, *words, **options):
        return start(*words, "--socket", self.socket, **options)

    def wait(self, name="t", *words):
        return int(self.run("wait", name, "--timeout", "90s", *words).stdout)

    def tables(self, *name):
        """Asked from this process, since tests poll it, and each start would take a core."""
        request = {"command": "status", **(client.naming(str(name[0])) if name else {})}
        return client.call(str(self.socket), request)["tables"]

    def status(self, name="t"):
        (table,) = self.tables(name)
        return table

    def reaches(self, name="t", **wanted):
        """The table's status, once it has all these values."""

        def there():
            seen[:] = [self.status(name)]
            return wanted.items() <= seen[0].items() and seen[0]

        seen = []
        try:
            return until(there)
        except AssertionError:
            raise AssertionError(f"{name} never reached {wanted}: {seen}") from None

    def metrics(self):
        """The text of a scrape, if it was configured with `with_metrics`."""
        port = re.search(r"127.0.0.1:(\d+)", self.config.read_text())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()

    def workers(self):
        return family(self.process.pid)[1:]


@contextlib.contextmanager
def daemon(sections, **options):
    with scratch() as home:
        os.chown(home, options.get("user", -1), -1)
        instance = Daemon(home)
        instance.configure(sections)
        with instance.running(**options):
            yield instance
