"""The files under deploy/kubernetes: their schemas, and a run of the job that needs no daemon."""

import argparse
import importlib
import os
import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from prefetchd.cli import _COMMANDS
from prefetchd.settings.config import load_config
from prefetchd.settings.units import parse_size

from ..support import clips, s3
from ..support.install import CHECKOUT
from ..support.processes import require

FILES = CHECKOUT / "deploy/kubernetes"
OBJECTS = {
    (own["kind"], own["metadata"]["name"]): own
    for file in FILES.iterdir()
    for own in yaml.safe_load_all(file.read_text())
}
PODS = {
    name: own["spec"]["template"]["spec"] for (_, name), own in OBJECTS.items() if "spec" in own
}
# A read-only root with no /dev/fuse and no /etc/passwd. The volumes are ready in $1.
_CONTAINER = """mount --bind "$1" "$1"; cd "$1"
mkdir -p dev proc usr ".$2"; ln -s usr/bin usr/lib usr/lib64 .
mount -o bind,ro /usr usr; mount -o bind,ro "$2" ".$2"; mount -t proc proc proc
for device in null urandom; do touch dev/$device; mount --bind /dev/$device dev/$device; done
mkdir -p etc/ssl/certs; cp /etc/ssl/certs/ca-certificates.crt etc/ssl/certs
for volume in $3; do mount --rbind ".$volume" ".$volume"; done
mount -o remount,bind,ro "$1"; shift 3; exec chroot . "$@"
"""


def parsed(container):
    name, *words = container["args"]
    module = importlib.import_module(f"prefetchd.cli.{_COMMANDS[name][0]}")
    getattr(module, f"configure_{name}")(parser := argparse.ArgumentParser())
    return parser.parse_args(words[: words.index("--")] if "--" in words else words)


def test_they_are_valid_and_agree_with_the_product(tmp_path):
    kinds = sorted(kind for kind, _ in OBJECTS)
    assert kinds == ["ConfigMap", "DaemonSet", "Job", "Job", "ServiceAccount"]
    for own in OBJECTS.values():
        kubernetes_validate.validate(own, "1.31", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(own | {"typo": 1}, "1.31", strict=True)
    (tmp_path / "c.toml").write_text(OBJECTS["ConfigMap", "prefetchd"]["data"]["prefetchd.toml"])
    assert load_config(str(tmp_path / "c.toml")).mounts["/mnt/prefetchd/lake"].job_budget
    for pod in PODS.values():
        assert ("ServiceAccount", pod["serviceAccountName"]) in OBJECTS
        volumes = {own["name"] for own in pod["volumes"]}
        for container in pod["containers"]:
            assert {own["name"] for own in container["volumeMounts"]} <= volumes
            # With workload identity there is no secret, and a pod must start all the same.
            assert all(own["secretRef"]["optional"] for own in container.get("envFrom", []))
            parsed(container)


def test_the_lines_for_workload_identity_are_valid_once_uncommented():
    for file in FILES.iterdir():
        text = re.sub(r"(?m)^( +)# (?=annotations:| *\S+/\S+: )", r"\1", file.read_text())
        *_, own = yaml.safe_load_all(text)
        kubernetes_validate.validate(own, "1.31", strict=True)
        if own["kind"] == "ServiceAccount":
            assert len(own["metadata"]["annotations"]) == 3
        else:
            labels = own["spec"]["template"]["metadata"]["labels"]
            assert labels["azure.workload.identity/use"] == "true"


def test_the_standalone_job_is_restricted_and_its_cache_fits_its_volume():
    """What the standard demands is there, and no field is that could hold what it forbids."""
    (container,) = (pod := PODS["train-standalone"])["containers"]
    harmless = {"serviceAccountName", "restartPolicy", "tolerations"}
    assert pod.keys() - harmless == {"securityContext", "containers", "volumes"}
    harmless = {"name", "image", "command", "args", "env", "envFrom", "resources", "volumeMounts"}
    assert container.keys() - harmless == {"securityContext"}
    context = pod["securityContext"] | container["securityContext"]
    assert all(context.pop(name) > 0 for name in ("runAsUser", "runAsGroup", "fsGroup"))
    assert context == {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    sizes = {own["name"]: parse_size(own["emptyDir"]["sizeLimit"] + "B") for own in pod["volumes"]}
    volume_at = {own["mountPath"]: own["name"] for own in container["volumeMounts"]}
    args = parsed(container)
    room = sizes[volume_at[os.path.dirname(args.cache_dir)]]
    assert parse_size(container["args"][container["args"].index("--cache-size") + 1]) <= 0.9 * room
    requested = parse_size(container["resources"]["requests"]["ephemeral-storage"] + "B")
    assert sum(sizes.values()) <= requested


@pytest.mark.root
def test_the_standalone_jobs_command_line_runs_as_its_pod_would(home, wheel):
    python = os.path.realpath(wheel.with_name("python"))
    require(python.startswith("/usr/bin/"), "needs /usr's Python")
    (container,) = (pod := PODS["train-standalone"])["containers"]
    ids, volumes = pod["securityContext"], [own["mountPath"] for own in container["volumeMounts"]]
    for volume in volumes:  # as the kubelet makes an emptyDir
        (path := home / volume[1:]).mkdir()
        os.chown(path, 0, ids["fsGroup"])
        path.chmod(0o2777)
    argv = ["unshare", "-mpf", "--kill-child", "sh", "-ec", _CONTAINER, "sh"]
    argv += [home, wheel.parents[1], " ".join(volumes), "setpriv", "--no-new-privs"]
    argv += [f"--reuid={ids['runAsUser']}", f"--regid={ids['runAsGroup']}", "--clear-groups"]
    argv += ["--bounding-set=-all", *container["command"], *container["args"]]
    with s3.server() as server:
        train, digest = clips.write(server, ["video", "caption"])
        (home / "train.py").write_text(train)
        env = {own["name"]: own["value"] for own in container["env"]} | s3.variables(server)
        env |= {"PATH": f"{wheel.parent}:/usr/bin:/usr/sbin", "AWS_METADATA_ENDPOINT": server.url}
        done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, f"{digest}\n"), done.stderr
    assert "warning" not in done.stderr
    cache = home / parsed(container).cache_dir[1:]
    assert (cache.stat().st_uid, cache.stat().st_mode & 0o777) == (ids["runAsUser"], 0o700)
    assert sum(own.stat().st_size for own in cache.rglob("*") if own.is_file()) >= 200 * 10_000
