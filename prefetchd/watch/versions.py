"""One `_versions` directory of a Lance table: its latest manifest, and those of given numbers."""

import time
from typing import NamedTuple, NoReturn

from ..errors import NotYetError, RefusedError, VersionGoneError
from ..model import File
from ..system.manifests import counts_down, manifest_name, newest_manifests_in
from ..system.source import Source

# The cheap signs miss one case: the next manifest already cleaned up, and ours kept by a tag.
_RELIST_SECONDS = 60.0
# A mount that gives no sign is listed at every poll, but no faster than this.
_NAMES_A_SECOND = 1000
# Where each request has a price, only every so many polls look for a pin that was cleaned up.
_POLLS_A_PIN = 30
# Directory times are coarse (JuiceFS skips updates within 100 ms), so look again after this long.
_SETTLE_SECONDS = 0.5


class Commit(NamedTuple):
    version: int
    file: File
    signature: object


class Versions:
    """A look is `begin`, any number of `latest` and `exactly`, and `end`. It lists at most once."""

    def __init__(self, source: Source, root: str) -> None:
        self._source = source
        self.root = root
        self.directory = f"{root}/_versions"
        self._polling = source.polling(root)
        self._latest: Commit | None = None
        self._pins: dict[int, Commit | VersionGoneError] = {}
        self._polls = 0
        self._signature: object = None
        self._settled_at = self._relist_at = 0.0
        self._unsettled = False
        # Of the look under way:
        self._fresh = self._touched = False
        self._names: dict[int, str] | None = None
        self._seen_latest: Commit | None = None
        self._seen_pins: dict[int, Commit | VersionGoneError] = {}

    def changed(self) -> bool:
        """Whether a look may have a new answer. Costs a few stats, however many pins there are."""
        latest, polling = self._latest, self._polling
        if latest and time.monotonic() >= self._relist_at:
            return True
        if polling.directory_times:
            return self._unsettled or self._source.signature(self.directory) != self._signature
        self._polls += 1
        turn, is_skipped = divmod(self._polls, _POLLS_A_PIN if polling.is_priced else 1)
        pins = [] if is_skipped else [p for p in self._pins.values() if isinstance(p, Commit)]
        known = {min(pins), pins[turn % len(pins)]} if pins else set()  # cleanup goes by age
        if latest and polling.may_probe:  # or else the next listing will tell
            if self._has(self._sibling(latest.file, latest.version + 1)):
                return True
            known.add(latest)
        return not all(map(self._stands, known))

    def begin(self, fresh: bool) -> None:
        self._fresh, self._touched = fresh, False
        if self._polling.directory_times:
            now, signature = time.monotonic(), self._source.signature(self.directory)
            if signature != self._signature:
                self._signature, self._settled_at = signature, now + _SETTLE_SECONDS
                self._touched = True
            self._unsettled = now < self._settled_at

    def end(self) -> None:
        self._latest, self._pins = self._seen_latest, self._seen_pins
        self._names, self._seen_latest, self._seen_pins = None, None, {}

    def latest(self) -> Commit:
        if self._seen_latest is None:
            known, found = self._latest, None
            if known and not self._fresh and time.monotonic() < self._relist_at:
                found = self._step_forward(known)
            if found is None or (found == known and self._touched):
                found = self._listed(None)
            self._seen_latest = found
        return self._seen_latest

    def exactly(self, version: int) -> Commit:
        known = self._seen_pins.get(version) or self._pins.get(version)
        if not known and not self._fresh and version >= (latest := self.latest()).version:
            known = latest if version == latest.version else self._to_come(version, latest.version)
        try:
            if not (known and self._still_holds(known, version)):
                known = self._probed(version) if self._polling.is_priced else self._listed(version)
        except VersionGoneError as error:
            known = error
        self._seen_pins[version] = known
        if isinstance(known, VersionGoneError):
            raise known.with_traceback(None)
        return known

    def _still_holds(self, known: Commit | VersionGoneError, version: int) -> bool:
        if isinstance(known, VersionGoneError):
            return not self._fresh and self._names is None
        if self._polling.is_priced:
            return self._stands(known)
        names = self._list() if self._fresh else self._names
        return (names is None or version in names) and self._stands(known)

    def _has(self, path: str) -> bool:
        return self._source.file_signature(path) is not None

    def _stands(self, commit: Commit) -> bool:
        return self._source.file_signature(commit.file.path) == commit.signature

    def _sibling(self, file: File, version: int) -> str:
        name = manifest_name(version, counts_down(file.path.rpartition("/")[2]))
        return f"{self.directory}/{name}"

    def _step_forward(self, known: Commit) -> Commit | None:
        if not self._polling.may_probe or not self._stands(known):
            return None
        version = known.version
        while self._has(self._sibling(known.file, version + 1)):
            version += 1
        return self._commit(version, self._sibling(known.file, version))

    def _commit(self, version: int, path: str) -> Commit:
        signature = self._source.file_signature(path)  # first, so that the stat is a fresh one too
        return Commit(version, self._source.stat(path), signature)

    def _probed(self, version: int) -> Commit:
        """Keys that may not list are refused an absent name too."""
        refusal = None
        for name in (manifest_name(version, True), manifest_name(version, False)):
            try:
                if signature := self._source.file_signature(path := f"{self.directory}/{name}"):
                    return Commit(version, self._source.stat(path), signature)
            except RefusedError as error:
                refusal = refusal or error
        try:
            return self._listed(version)
        except RefusedError:
            if refusal:
                hint = f"keys that may not list get that too if there is no version {version}"
                raise RefusedError(f"{refusal}; {hint}", refusal.path) from None
            raise NotYetError(f"{self.root} has no version {version}", self.root) from None

    def _list(self) -> dict[int, str]:
        if self._names is None:
            self._names = newest_manifests_in(self._source, self.directory)
        return self._names

    def _listed(self, version: int | None) -> Commit:
        if not (names := self._list()):
            raise NotYetError(f"{self.directory} holds no version yet", self.directory)
        if version is None:
            version, self._relist_at = max(names), time.monotonic() + self._rest(len(names))
        if version in names:
            return self._commit(version, f"{self.directory}/{names[version]}")
        if version > (newest := max(names)):
            self._to_come(version, newest)
        rest = "its latest is " if self._polling.is_priced else f"it has {min(names)} to "
        problem = f"no longer has version {version}; {rest}{newest}"
        raise VersionGoneError(f"{self.root} {problem}", self.root)

    def _rest(self, names: int) -> float:
        """How many seconds a listing of so many names lasts."""
        polling, thousands = self._polling, names / _NAMES_A_SECOND
        if polling.is_priced:
            return _RELIST_SECONDS * max(thousands, 1)
        return thousands + _RELIST_SECONDS * (polling.may_probe or polling.directory_times)

    def _to_come(self, version: int, newest: int) -> NoReturn:
        problem = f"has no version {version} yet; the latest is {newest}"
        raise NotYetError(f"{self.root} {problem}", self.root)
