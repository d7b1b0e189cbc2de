"""Where one table stands, and every change to that. Values only: nothing here blocks.

A caller that must not hear a stale answer takes a ticket. A look at the table covers the tickets
taken before it began, and the pass that warms what the look found answers them.
"""

from collections.abc import Sequence

from ..errors import PrefetchError
from ..ledger import Claim
from ..model import Plan, Snapshot, TableStatus
from .retries import Failure


class Standing:
    def __init__(self, name: str, path: str) -> None:
        self.shown = TableStatus(name, path, "warming")
        self.target: Snapshot | None = None
        self.settled: Snapshot | None = None  # what the ledger is known to hold whole
        self.failure: Failure | None = None
        self._answer: TableStatus | None = None
        self._complete = True
        # The last ticket that was taken, looked for, covered by this pass, answered, and failed.
        self._asked = self._looked = self._covered = self._answered = self._failed = 0

    def take_ticket(self) -> int:
        self._asked += 1
        return self._asked

    @property
    def is_waited_for(self) -> bool:
        return self._asked > max(self._answered, self._failed)

    def outcome(self, ticket: int) -> TableStatus | PrefetchError | None:
        answer, failure = self._answer, self.failure
        if answer and self._answered >= ticket:
            return answer
        return failure.error if failure and failure.final and self._failed >= ticket else None

    def start_look(self) -> bool:
        """Whether a caller is waiting for this look."""
        before, self._looked = self._looked, self._asked
        return self._looked > before

    def saw(self, snapshot: Snapshot) -> None:
        if snapshot != self.target:
            self.failure = None
        self.target = snapshot
        if snapshot == self.settled and self._answer:
            self.shown = self._answer
        else:
            self.shown = self.shown._replace(
                state="warming",
                verified=False,
                target_version=snapshot.version,
                branch=snapshot.branch,
            )

    def cover_tickets(self) -> None:
        """What the last look found is what this pass is warming."""
        self._covered = self._looked

    def planned(self, plan: Plan, claims: Sequence[Claim], shortfall: int) -> None:
        self._complete = plan.complete
        self.shown = self.shown._replace(
            planned_bytes=sum(claim.planned_bytes for claim in claims),
            done_bytes=sum(claim.done_bytes for claim in claims),
            cache_bytes=sum(claim.cache_bytes for claim in claims),
            shortfall_bytes=shortfall,
            warnings=plan.warnings,
            share=plan.share,
        )
        if shortfall or not all(claim.settled for claim in claims):
            self.unsettle()

    def warmed(self, snapshot: Snapshot, verified: bool, missing_bytes: int | None) -> None:
        self._answer = self.shown._replace(
            state="warm",
            target_version=snapshot.version,
            warm_version=snapshot.version,
            branch=snapshot.branch,
            done_bytes=self.shown.planned_bytes,
            verified=verified and self._complete,
            missing_bytes=missing_bytes,
        )
        behind = self.shown._replace(warm_version=snapshot.version)
        self.shown = self._answer if self.target == snapshot else behind
        self.settled, self.failure = snapshot, None
        self.still_warm()

    def still_warm(self) -> None:
        self._answered = self._covered

    def failed(self, failure: Failure) -> None:
        self.failure, self._failed = failure, self._looked
        if failure.state == "waiting":
            self.target, self.shown = None, TableStatus(self.shown.name, self.shown.path)

    def unsettle(self) -> None:
        """The last warm version stays reported, but the ledger no longer vouches for it."""
        self.settled = None
        self.shown = self.shown._replace(state="warming", verified=False)

    def disclaim(self) -> None:
        """No version is known to be warm."""
        self.unsettle()
        self._answer = None
        self.shown = self.shown._replace(warm_version=None, done_bytes=0)
