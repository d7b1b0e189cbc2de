"""Among jobs, the older one keeps its room in the `job_budget`."""

import subprocess

from ..support.commands import Daemon, finish, start
from ..support.processes import until
from ..support.sites import write


def test_a_running_job_keeps_its_room_from_a_newer_hold_even_after_a_restart(home, stack):
    def states():
        return {h["id"][:4]: h["state"] for t in d.tables() for h in t.get("holds", ())}

    old, new = home / "old", home / "new"
    write(old), write(new)
    d = Daemon(home)
    d.configure({"mounts.m": {"path": home, "job_budget": "1.5MB"}})
    with d.running():
        command = ["--", "sh", "-c", "echo started; cat"]
        job = start("exec", old, "--wait", "--socket", d.socket, *command, stdin=subprocess.PIPE)
        stack.callback(job.kill)
        assert job.stdout.readline() == "started\n"
        assert "job_budget" in d.run("wait", new, "--hold", "late", code=4).stderr
        d.run("hold", new, "--version", 1, "--id", "late")
        until(lambda: states() == {"exec": "warm", "late": "over_budget"})
    with d.running():
        until(lambda: states() == {"exec": "warm", "late": "over_budget"})
        finish(job)
        until(lambda: states() == {"late": "warm"})
