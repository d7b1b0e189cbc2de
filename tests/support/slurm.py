"""A real Slurm of one node, on loopback."""

import contextlib
import os
import socket
import subprocess

from .mounts import scratch
from .processes import assert_marked_root, free_port, program, running


@contextlib.contextmanager
def cluster(env):
    """Yields `env` with what its commands need."""

    def is_idle():
        return (
            "idle"
            in subprocess.run(["sinfo", "-h"], env=env, capture_output=True, text=True).stdout
        )

    assert_marked_root("Slurm")
    with scratch() as work, contextlib.ExitStack() as stack:
        host = socket.gethostname().partition(".")[0]
        (work / "key").write_bytes(os.urandom(64))
        (work / "key").chmod(0o600)
        settings = f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthInfo=socket={work}/munge
            SlurmUser=root
            StateSaveLocation={work}/state
            SlurmdSpoolDir={work}/spool
            SlurmctldPidFile={work}/controller.pid
            SlurmdPidFile={work}/node.pid
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0
            MailProg=/bin/true
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2
            PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:2
        """
        (work / "slurm.conf").write_text(settings.replace("    ", ""))
        # No cgroup is used, and of the two plugins only this one starts without looking at them.
        (work / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        env = env | {"SLURM_CONF": str(work / "slurm.conf")}
        munge = [program("munged"), "-Ff", f"--socket={work}/munge", f"--key-file={work}/key"]
        munge += [f"--pid-file={work}/munge.pid", f"--seed-file={work}/seed"]
        stack.enter_context(running(munge, work / "log", (work / "munge").exists))
        stack.enter_context(
            running([program("slurmctld"), "-D"], work / "log", lambda: True, env=env)
        )
        stack.enter_context(running([program("slurmd"), "-D"], work / "log", is_idle, env=env))
        yield env
