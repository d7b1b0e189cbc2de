"""What a target may do just now."""

from __future__ import annotations

from typing import NamedTuple

from .requests import Key


class Permissions(NamedTuple):
    """What its demands allow a target just now. A target with none is only remembered."""

    key: Key  # under which its work is counted
    priority: int
    waited: int  # the stamp of the newest wait for it, or 0
    use_after: int  # files that were last used before this stamp are to be used again
    may_plan: bool
    may_check: bool
    may_fetch: bool

    def joined(self, lower: Permissions) -> Permissions:
        return self._replace(
            waited=max(self.waited, lower.waited),
            may_plan=self.may_plan or lower.may_plan,
            may_check=self.may_check or lower.may_check,
            may_fetch=self.may_fetch or lower.may_fetch,
        )
