"""What a store's client is made from, and what a failure to sign in means."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ..faults import Outlook, StoreFault


class Keys(NamedTuple):
    values: dict[str, str | None]  # as a credential provider of obstore's gives them
    expiry: float | None  # in seconds since the epoch


@dataclasses.dataclass(frozen=True)
class Setup:
    config: dict[str, str] = dataclasses.field(repr=False)
    files: tuple[str | None, ...] = ()  # a change to which may mean new keys
    # Raises SignInFault. Without it, the keys are in `config`, or obstore signs in by itself.
    sign_in: Callable[[], Keys] | None = dataclasses.field(default=None, compare=False)
    renews: bool = False  # whether signing in again may give other keys, with the same files


class SignInFault(StoreFault):
    """It has no status, since a sign-in service's 403 says nothing of any object."""

    def __init__(self, cause: str, outlook: Outlook = Outlook.LASTING) -> None:
        super().__init__(cause, outlook)


class NoKeys(SignInFault):
    """Either this is no cloud's machine, or its metadata service is down."""

    def __init__(self, fix: str) -> None:
        cause = f"no keys are set, and no cloud metadata service gives any; {fix}"
        super().__init__(cause, Outlook.UNKNOWN)


def of_service(service: str, status: int, code: str, fix: str) -> SignInFault:
    """A `status` of 0 is no answer. The answer's own text is left out, as it may quote a token."""
    if not status:
        return SignInFault(f"cannot sign in: {service} does not answer", Outlook.PASSING)
    cause = f"cannot sign in: {service} answers {status} {code}".strip()
    if status in (408, 429) or status >= 500 or "Throttl" in code or "IDPCommunication" in code:
        return SignInFault(cause, Outlook.PASSING)
    return SignInFault(f"{cause}; {fix}")
