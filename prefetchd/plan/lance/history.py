"""Which data files a table's versions have listed, told from few of their manifests.

Each manifest repeats the last one's fragments, so reading them all costs the square of their
number. A file leaves the table where the size of the manifests jumps, so those are read first.
"""

import contextlib
from collections.abc import Mapping

from ...errors import BadFileError
from ...model import File
from ...system.manifests import manifests_in
from ...system.source import Source
from .manifest import Manifest
from .proto import decode

_CLOCK_SKEW_NS = 10 * 10**9  # between the writer of a file and that of the manifest
# One search reads as much as so many of the largest manifest, and so much for each version.
_LARGEST_MANIFESTS = 3
_BYTES_A_VERSION = 1024


class History:
    def __init__(self, source: Source, root: str) -> None:
        self._source, self._directory = source, f"{root}/_versions"
        self.listed: set[str] = set()
        self._doubted_until_ns = 0  # a manifest that was left unread may list what is older
        self._sizes: dict[int, int] = {}  # of the versions that were read, or passed over
        self._latest: File | None = None
        self._fragments: set[bytes] = set()  # of the last manifest that was read

    def follow(self, version: int, commit: File) -> None:
        if commit != self._latest:
            self._read(version, commit)
            self._latest = commit

    def keep_only(self, names: set[str]) -> None:
        if len(self.listed) > 2 * len(names) + 1024:
            self.listed &= names
            self._latest, self._fragments = None, set()  # its files may not show yet

    def unlisted(self, files: Mapping[str, File], latest: int, most_bytes: float) -> set[str]:
        """The names that no version up to `latest` seems to list. Each version is weighed once."""
        if not (names := files.keys() - self.listed):
            return names
        since_ns = min(files[name].mtime_ns for name in names) - _CLOCK_SKEW_NS
        commits = self._new_commits(since_ns, latest)
        sizes = self._sizes
        sizes |= {version: commit.size for version, commit in commits.items()}

        def jump(version: int) -> int:
            return abs(sizes[version] - sizes.get(version + 1, 0))

        def promise(version: int) -> tuple[int, int]:
            """A manifest may also record what its commit removed, so the fall can come late."""
            return max(jump(version), jump(version + 1) if version + 1 in sizes else 0), version

        largest = max((commit.size for commit in commits.values()), default=0)
        left = min(_LARGEST_MANIFESTS * largest + _BYTES_A_VERSION * len(commits), most_bytes)
        for version in sorted(commits, key=promise, reverse=True):
            if names and (commit := commits[version]).size <= left:
                left -= commit.size
                with contextlib.suppress(BadFileError):  # cleaned up meanwhile
                    self._read(version, commit)
                names -= self.listed
            elif names and sizes.get(version + 1, 0) <= sizes[version]:
                self._doubted_until_ns = max(self._doubted_until_ns, commits[version].mtime_ns)
        return {name for name in names if files[name].mtime_ns > self._doubted_until_ns}

    def _new_commits(self, since_ns: int, latest: int) -> dict[int, File]:
        """A file of an old version is listed by a manifest that is younger than the file."""
        names, commits = manifests_in(self._source, self._directory), {}
        self._sizes = {version: size for version, size in self._sizes.items() if version in names}
        for version in sorted(names.keys() - self._sizes.keys(), reverse=True):
            with contextlib.suppress(BadFileError):
                commit = self._source.stat(f"{self._directory}/{names[version]}")
                if commit.mtime_ns < since_ns:
                    break
                if version < latest:
                    commits[version] = commit
        return commits

    def _read(self, version: int, commit: File) -> None:
        fragments = set(Manifest(self._source, commit, version).fragments)
        for raw in fragments - self._fragments:
            fragment = decode("Fragment", raw, commit.path)
            files = (*fragment.files, *(overlay.file for overlay in fragment.overlays))
            self.listed |= {file.path.decode(errors="replace") for file in files}
        self._fragments, self._sizes[version] = fragments, commit.size
