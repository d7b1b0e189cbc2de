"""Makes one request to a store, as often as its faults call for."""

import errno
import itertools
import os
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import os_error
from .client import Client
from .faults import Outlook, StoreFault, is_bad_name
from .outages import Outages

T = TypeVar("T")
_LONGEST_PAUSE_SECONDS = 5.0
_RETRIES_OF_THE_UNKNOWN = 3  # as Lance has for an answer that breaks off


def _lances(limit: str, default: int) -> int:
    given = os.environ.get(f"OBJECT_STORE_CLIENT_{limit}", "").strip()
    return int(given) if given.isdecimal() else default


class Requests:
    """Every failure is an OSError. Unless it `is_patient`, it gives up when Lance would."""

    def __init__(self, url: str, is_patient: bool) -> None:
        self.client, self.outages = Client(url), Outages(url)
        self.is_patient = is_patient
        self.last_fault = ""  # of those that were retried
        self._most_retries = _lances("MAX_RETRIES", 10)
        self._most_seconds = _lances("RETRY_TIMEOUT", 180)

    def make(self, request: Callable[[Any], T], may_take_long: bool = False) -> T:
        """`request` is given obstore's store."""
        unknowns = 0
        with self.outages.attempt(may_take_long) as attempt:
            for tried in itertools.count(1):
                try:
                    return self.once(request)
                except StoreFault as fault:
                    unknowns += fault.outlook is Outlook.UNKNOWN
                    is_late = time.monotonic() > attempt.began + self._most_seconds
                    if (
                        fault.outlook is Outlook.LASTING
                        or unknowns > _RETRIES_OF_THE_UNKNOWN
                        or (not self.is_patient and (tried > self._most_retries or is_late))
                    ):
                        raise
                    self.last_fault = attempt.cause = fault.cause
                pause = min(0.05 * 2 ** min(tried, 10), _LONGEST_PAUSE_SECONDS)
                time.sleep(pause * random.uniform(0.5, 1))
        raise AssertionError("unreachable")

    def once(self, request: Callable[[Any], T]) -> T:
        """It is repeated only with new keys, or in another region."""
        from obstore.exceptions import InvalidPathError

        while True:
            store = self.client.store
            try:
                return request(store)
            except FileNotFoundError:
                raise os_error(errno.ENOENT) from None
            except InvalidPathError as error:
                cause = f"a key there is not a valid path: {str(error).splitlines()[0][-200:]}"
                raise StoreFault(cause, Outlook.LASTING) from None
            except StoreFault:
                raise
            except Exception as error:  # a provider of keys may raise anything
                if is_bad_name(error):
                    raise os_error(errno.ENOENT) from None
                if not self.client.recover(store, fault := self.client.fault(error)):
                    raise fault from None
