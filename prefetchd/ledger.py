"""What of one table has been read and checked. It lives in memory, and dies with a mount."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .io.mounts import Mount
from .model import File, FilePlan
from .ranges import Range, Ranges, intersect, merge, subtract, total, within


@dataclass(slots=True, eq=False)
class Claim:
    """One file on one mounting of a filesystem."""

    file: File
    mount: Mount
    plan: FilePlan | None = None  # what `cover`, `footprint` and the byte counts are for
    cover: Ranges = ()  # what must be cached
    footprint: Ranges = ()  # what the cache will hold for it
    planned_bytes: int = 0
    cache_bytes: int = 0
    done_bytes: int = 0
    read: Ranges = ()
    settled: bool = False  # all of `cover` was read, and then looked for
    verified: bool = False


class Ledger:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.mounts: frozenset[Mount] = frozenset()
        self._lock = threading.Lock()

    def copy(self) -> "Ledger":
        twin = Ledger()
        with self._lock:
            twin.claims = {path: replace(claim) for path, claim in self.claims.items()}
            twin.mounts = self.mounts
        return twin

    def is_void(self) -> bool:
        return not all(mount.alive for mount in self.mounts)

    def is_verified(self) -> bool:
        return all(claim.verified for claim in list(self.claims.values()))

    def progress(self) -> tuple[int, int]:
        """Planned bytes that are read, and all of them."""
        claims = list(self.claims.values())
        return sum(c.done_bytes for c in claims), sum(c.planned_bytes for c in claims)

    def doubt(self) -> None:
        """Keeps what each file needs, and forgets that any of it was read."""
        for claim in list(self.claims.values()):
            self.mark_lost(claim, claim.read)

    def claim(self, file: File, mount: Mount) -> Claim:
        with self._lock:
            claim = self.claims.get(file.path)
            if claim is None or claim.file != file or claim.mount is not mount:
                claim = self.claims[file.path] = Claim(file, mount)
                self.mounts |= {mount}
            return claim

    def keep(self, claims: Iterable[Claim]) -> None:
        """Forgets other files: nothing keeps them warm any longer."""
        kept = {claim.file.path: claim for claim in claims}
        with self._lock:
            self.claims, self.mounts = kept, frozenset(claim.mount for claim in kept.values())

    def want(self, claim: Claim, plan: FilePlan, cover: Ranges, footprint: Ranges) -> None:
        with self._lock:
            claim.settled = claim.settled and not subtract(cover, claim.cover)
            claim.plan, claim.cover, claim.footprint = plan, cover, footprint
            claim.planned_bytes, claim.cache_bytes = total(plan.ranges), total(footprint)
            claim.read = intersect(claim.read, footprint)
            claim.done_bytes = total(intersect(plan.ranges, claim.read))

    def mark_read(self, claim: Claim, spans: Iterable[Range]) -> None:
        with self._lock:
            for span in subtract(merge(spans), claim.read):
                claim.done_bytes += total(within(claim.plan.ranges, span)) if claim.plan else 0
                claim.read = merge([*claim.read, span])

    def mark_lost(self, claim: Claim, lost: Ranges) -> None:
        with self._lock:
            claim.settled, claim.read = False, subtract(claim.read, lost)
            claim.done_bytes = total(intersect(claim.plan.ranges, claim.read)) if claim.plan else 0
