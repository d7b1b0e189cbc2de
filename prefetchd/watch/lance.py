"""The wanted version of a Lance table: the latest, a number, a tag or a branch."""

import re
import time
from urllib.parse import quote

from ..errors import CorruptError, FileMissingError, NotYetError, VersionGoneError
from ..model import File, Selection, Snapshot
from ..system.source import Source, inside, read_json_object

MAX_REF_BYTES = 1 << 20
_MANIFEST = re.compile(r"([0-9]{1,20})\.manifest")
_LAST = 2**64 - 1
# The cheap signs miss one case: the next manifest already cleaned up, and ours kept by a tag.
_RELIST_SECONDS = 60.0
# A mount that gives no sign is listed at every poll, but no faster than this.
_NAMES_A_SECOND = 1000
# Directory times are coarse (JuiceFS skips updates within 100 ms), so look again after this long.
_SETTLE_SECONDS = 0.5


def _version_of(digits: str) -> int:
    return _LAST - int(digits) if len(digits) == 20 else int(digits)


class _Versions:
    """One `_versions` directory."""

    def __init__(self, source: Source, root: str) -> None:
        self._source = source
        self.root = root
        self.directory = f"{root}/_versions"
        self._polling = source.polling(root)
        self._latest: tuple[int, File] | None = None
        self._latest_signature: object = None
        self._signature: object = None
        self._settled_at = 0.0
        self._unsettled = False
        self._relist_at = 0.0

    def changed(self) -> bool:
        """Whether `latest` may have a new answer. Costs one or two stats."""
        if (latest := self._latest) is None or time.monotonic() >= self._relist_at:
            return True
        if self._polling.directory_times:
            return self._unsettled or self._source.signature(self.directory) != self._signature
        if not self._polling.may_probe:
            return False  # until the next listing is due
        version, file = latest
        if self._source.signature(self._sibling(file, version + 1)) is not None:
            return True
        return self._source.signature(file.path) != self._latest_signature

    def latest(self, fresh: bool) -> tuple[int, File]:
        touched = self._note_directory()
        known, self._latest = self._latest, None
        found = None
        if known and not fresh and time.monotonic() < self._relist_at:
            found = self._step_forward(*known)
        if found is None or (found == known and touched):
            found = self._pick(self._list(), None)
        self._latest_signature = self._source.signature(found[1].path)
        self._latest = found
        return found

    def exactly(self, version: int) -> File:
        # Listed, not probed: the mount might remember the name of a version yet to come.
        return self._pick(self._list(), version)[1]

    def _note_directory(self) -> bool:
        if not self._polling.directory_times:
            return False
        now, signature = time.monotonic(), self._source.signature(self.directory)
        if touched := signature != self._signature:
            self._signature, self._settled_at = signature, now + _SETTLE_SECONDS
        self._unsettled = now < self._settled_at
        return touched

    def _sibling(self, file: File, version: int) -> str:
        inverted = len(file.path.rpartition("/")[2]) == 20 + len(".manifest")
        digits = f"{_LAST - version:020}" if inverted else str(version)
        return f"{self.directory}/{digits}.manifest"

    def _step_forward(self, version: int, file: File) -> tuple[int, File] | None:
        if not self._polling.may_probe:
            return None
        if self._source.signature(file.path) != self._latest_signature:
            return None
        while self._source.signature(self._sibling(file, version + 1)) is not None:
            version += 1
        return version, self._source.stat(self._sibling(file, version))

    def _list(self) -> dict[int, str]:
        names = self._source.names(self.directory) or []
        pause = len(names) / _NAMES_A_SECOND
        self._relist_at = time.monotonic() + pause + _RELIST_SECONDS * any(self._polling)
        return {_version_of(m[1]): m[0] for m in map(_MANIFEST.fullmatch, names) if m}

    def _pick(self, names: dict[int, str], version: int | None) -> tuple[int, File]:
        if not names:
            raise NotYetError(f"{self.directory} holds no version yet", self.directory)
        newest = max(names)
        version = newest if version is None else version
        if version > newest:
            problem = f"has no version {version} yet; the latest is {newest}"
            raise NotYetError(f"{self.root} {problem}", self.root)
        if version not in names:
            problem = f"no longer has version {version}; it has {min(names)} to {newest}"
            raise VersionGoneError(f"{self.root} {problem}", self.root)
        return version, self._source.stat(f"{self.directory}/{names[version]}")


class LanceWatcher:
    marker = "_versions"

    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        self._source = source
        self._table = table
        self._selection = selection
        self._main = _Versions(source, table)
        self._branch: _Versions | None = None
        self._followed: tuple[_Versions, ...] = ()
        self._signatures: dict[str, object] = {}

    def directories(self) -> list[str]:
        """Where a local commit would show."""
        parents = [path.rpartition("/")[0] for path in self._signatures]
        return [*(versions.directory for versions in self._followed), *parents]

    def changed(self) -> bool:
        signatures = self._signatures.items()
        return any(versions.changed() for versions in self._followed) or any(
            self._source.signature(path) != signature for path, signature in signatures
        )

    def resolve(self, fresh: bool) -> Snapshot:
        version, branch = self._selection.version, self._selection.branch
        pointers: list[File] = []
        followed: list[_Versions] = []
        signatures: dict[str, object] = {}
        if self._selection.tag is not None:
            pointers.append(self._reference("tags", self._selection.tag, signatures))
            version, branch = self._read_tag(pointers[0])
        versions, branch = self._main, None if branch == "main" else branch
        if branch is not None:
            # Lance opens main's latest manifest on its way to a branch.
            root = inside(f"{self._table}/tree", branch, self._table)
            pointers += [
                self._reference("branches", branch, signatures),
                self._main.latest(fresh)[1],
            ]
            followed.append(self._main)
            if self._branch is None or self._branch.root != root:
                self._branch = _Versions(self._source, root)
            versions = self._branch
        if version is None:
            version, manifest = versions.latest(fresh)
            followed.append(versions)
        else:
            manifest = versions.exactly(version)
            signatures[manifest.path] = self._source.signature(manifest.path)
        self._followed, self._signatures = tuple(followed), signatures
        return Snapshot("lance", versions.root, version, manifest, tuple(pointers), branch)

    def _reference(self, kind: str, name: str, signatures: dict[str, object]) -> File:
        directory = f"{self._table}/_refs/{kind}"
        path = f"{directory}/{quote(name, safe='')}.json"
        # The listing also makes the kernel drop a name that another node has just replaced.
        present = self._source.names(directory) or []
        try:
            if path.rpartition("/")[2] in present:
                signatures[path] = self._source.signature(path)
                return self._source.stat(path)
        except FileMissingError:
            pass
        known = ", ".join(sorted(n.removesuffix(".json") for n in present)[:12]) or "none"
        word = "tag" if kind == "tags" else "branch"
        raise NotYetError(f'{self._table} has no {word} "{name}"; its {kind}: {known}', path)

    def _read_tag(self, file: File) -> tuple[int, str | None]:
        tag = read_json_object(self._source, file, MAX_REF_BYTES, "tag")
        version, branch = tag.get("version"), tag.get("branch")
        if type(version) is not int or version < 0 or not isinstance(branch, str | None):
            raise CorruptError(f"{file.path}: this tag names no version", file.path)
        if branch is not None:
            inside(f"{self._table}/tree", branch, file.path)
        return version, branch
