"""The wanted versions of a Lance table: the latest, a number, a tag or a branch."""

import contextlib
from collections.abc import Collection
from urllib.parse import quote

from ..errors import CorruptError, FileMissingError, NotYetError, PrefetchError
from ..model import File, Reference, Snapshot
from ..settings.urls import is_url
from ..system.source import Source, inside, read_json_object
from .versions import Versions

MAX_REF_BYTES = 1 << 20


class LanceWatcher:
    def __init__(self, source: Source, table: str) -> None:
        self._source = source
        self._table = table
        self._versions: dict[str, Versions] = {}  # of main and of each wanted branch, by root
        self._signatures: dict[str, object] = {}  # of the wanted tags and branches

    def directories(self) -> list[str]:
        parents = [path.rpartition("/")[0] for path in self._signatures]
        return [*(versions.directory for versions in self._versions.values()), *parents]

    def changed(self) -> bool:
        signatures = self._signatures.items()
        return any(versions.changed() for versions in self._versions.values()) or any(
            self._source.file_signature(path) != signature for path, signature in signatures
        )

    def resolve(
        self, references: Collection[Reference], fresh: bool
    ) -> dict[Reference, Snapshot | PrefetchError]:
        found: dict[Reference, Snapshot | PrefetchError] = {}
        begun: dict[str, Versions] = {}
        signatures: dict[str, object] = {}

        def versions(root: str) -> Versions:
            if root not in begun:
                begun[root] = self._versions.get(root) or Versions(self._source, root)
                begun[root].begin(fresh)
            return begun[root]

        def snapshot(version: int | None, tag: str | None, branch: str | None) -> Snapshot:
            pointers, root = [], self._table
            if tag is not None:
                pointers.append(self._reference("tags", tag, signatures))
                version, branch = self._read_tag(pointers[0])
            if (branch := None if branch == "main" else branch) is not None:
                root = inside(f"{self._table}/tree", branch, self._table)
                pointers.append(self._reference("branches", branch, signatures))
                # Lance opens main's latest manifest on its way to a branch.
                pointers.append(versions(self._table).latest().file)
            commit = versions(root).latest() if version is None else versions(root).exactly(version)
            return Snapshot("lance", root, commit.version, commit.file, tuple(pointers), branch)

        for reference in references:
            try:
                found[reference] = snapshot(*reference)
            except PrefetchError as error:
                found[reference] = error
        for own in begun.values():
            own.end()
        self._versions, self._signatures = begun, signatures
        return found

    def _reference(self, kind: str, name: str, signatures: dict[str, object]) -> File:
        directory = f"{self._table}/_refs/{kind}"
        path = f"{directory}/{quote(name, safe='')}.json"
        # On a mount, the listing also makes the kernel drop a name that was just replaced.
        present = None if is_url(path) else self._source.names(directory) or []
        with contextlib.suppress(FileMissingError):
            if present is None or path.rpartition("/")[2] in present:
                signature, file = self._source.file_signature(path), self._source.stat(path)
                signatures[path] = signature
                return file
        present = present or self._source.names(directory) or []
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
