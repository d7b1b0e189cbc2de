"""Mounts that give no evidence. All but s3fs are known from their documentation alone."""

from ...model import File, Limits
from ...ranges import Ranges
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from .arguments import server_arguments
from .base import Finding, Profile


class _Documented(Profile):
    programs: tuple[str, ...] = ()
    cache_option = ""
    turn_on = ""
    advice: tuple[Finding, ...] = ()
    was_run = False

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self.caches = self._has_cache()

    def _has_cache(self) -> bool | None:
        arguments = server_arguments(self.programs, self.entry)
        if arguments is None:
            return None
        if arguments.get(self.cache_option):
            return True
        return None if arguments.get("config-file") else False

    def findings(self) -> list[Finding]:
        found = [Finding("note", "this profile comes from documentation and was never run")]
        found *= not self.was_run
        if self.caches is None:
            found.append(Finding("unknown", "whether its cache is on is unknown", self.turn_on))
        elif not self.caches:
            fix = f"{self.turn_on}, or put `prefetchd mount` over it"
            found.append(Finding("problem", "it has no cache on this node's disk", fix))
        return [*found, *self.advice]


class _WholeFiles(_Documented):
    whole_files = True

    def cover(self, file: File, ranges: Ranges) -> Ranges:
        return ((0, file.size),) if ranges else ()

    def pieces(self, file: File, ranges: Ranges) -> Ranges:
        return ((0, file.size),) if ranges else ()


class Mountpoint(_Documented):
    kind = "mountpoint-s3"
    programs = ("mount-s3",)
    cache_option = "cache"
    turn_on = "mount with --cache DIR"
    commit_delay_seconds = 0.0  # listings are not cached
    advice = (Finding("note", "missing names are remembered for 60s", "lower --metadata-ttl"),)


class Gcsfuse(_WholeFiles):
    kind = "gcsfuse"
    programs = ("gcsfuse",)
    cache_option = "cache-dir"
    turn_on = "mount with --cache-dir DIR"
    advice = (
        Finding(
            "warning",
            "it caches whole files, so choosing columns saves only files that hold none of them",
            "mount without --cache-dir and put `prefetchd mount` over it",
        ),
    )


class S3fs(_WholeFiles):
    kind = "s3fs"
    programs = ("s3fs",)
    cache_option = "use-cache"
    turn_on = "mount with -o use_cache=DIR"
    lag_seconds = 900.0
    was_run = True
    advice = (
        Finding("warning", "it fetches far past each read, so whole files are warmed"),
        Finding("warning", "by default commits show up to 15m late", "-o stat_cache_expire=5"),
    )


class Nfs(_Documented):
    kind = "nfs"
    turn_on = "mount with -o fsc and run cachefilesd"
    polling = Polling(may_probe=False, directory_times=True)
    advice = (Finding("note", "missing names are remembered", "mount with lookupcache=positive"),)

    def _has_cache(self) -> bool:
        return any(option.partition("=")[0] == "fsc" for option in self.entry.options)


def documented_profile(entry: MountEntry, limits: Limits) -> Profile | None:
    by_type = {"fuse.gcsfuse": Gcsfuse, "fuse.s3fs": S3fs, "nfs": Nfs, "nfs4": Nfs}
    if entry.is_fuse and "mountpoint-s3" in (entry.source, entry.type.removeprefix("fuse.")):
        return Mountpoint(entry, limits)
    return by_type[entry.type](entry, limits) if entry.type in by_type else None
