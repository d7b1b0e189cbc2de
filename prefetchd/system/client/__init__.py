"""obstore's client for one bucket, with the keys, region and endpoint that Lance would use."""

import contextlib
import math
import os
import threading
import time
from typing import Any

from ...errors import MountError
from ...settings.storage import is_true
from ...settings.urls import STORES
from ..faults import Outlook, StoreFault, fault_of
from . import aws, azure, google, region, stores, variables
from .setup import Keys, NoKeys, Setup, SignInFault

_SETUPS = {"aws": aws.setup, "google": google.setup, "azure": azure.setup}
_OF_STALE_KEYS = {
    "AuthenticationFailed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_AHEAD_SECONDS = 300.0  # of their expiry, keys are renewed
_WAIT_SECONDS = 30.0  # for a sign-in, before a request fails and says why
_SOON_SECONDS = 0.5  # the least time between two sign-ins
_DOUBT_SECONDS = 180.0  # for which a source of keys that worked, and gives no reason, may come back
_REPEATS = 3  # of one request
_SETTLED_SECONDS = 60.0  # by when a client that could never sign in has been given up


class _Rarer:
    """Allows something at once, and then ever more rarely."""

    def __init__(self) -> None:
        self._next, self._pause = 0.0, 1.0

    def allows(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        self._next, self._pause = now + self._pause, min(self._pause * 2, 300)
        return True


class _Request(threading.local):
    began = repeated_at = -math.inf
    repeats = 0


def _stamps(setup: Setup) -> list[object]:
    found: list[object] = []
    for path in filter(None, (variables.followed(), *setup.files)):
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            found.append((path, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return found


class Client:
    """Thread-safe. Take `store` anew for each request, since new keys make a new one."""

    def __init__(self, url: str) -> None:
        """`url` is the bucket's own. Raises MountError for settings that cannot work."""
        scheme, _, self._bucket = url.partition("://")
        self._kind = STORES[scheme]
        self._given = variables.settings(self._kind)
        try:
            self._setup = _SETUPS[self._kind](self._bucket, self._given)
            self._store = stores.make(self._kind, self._setup, None, None)
        except SignInFault as fault:
            raise MountError(f"cannot use {url}: {fault.strerror}", url) from None
        self.lists_in_order = not is_true(self._setup.config.get("aws_s3_express"))
        self._keys: Keys | None = None
        self._region: str | None = None
        self._stamps = _stamps(self._setup)
        self._failure: StoreFault | None = None
        self._renewal: threading.Thread | None = None
        self._renewed_at = self._doubted_until = -math.inf
        # On the wall clock, which goes on while a machine sleeps, as the keys' life does.
        is_ready = not self._setup.sign_in and not self._lacks_region(self._setup)
        self._due = self._expiry = math.inf if is_ready else 0.0
        # obstore does not say when it has signed in by itself.
        self._settled_at = time.monotonic() + _SETTLED_SECONDS if is_ready else math.inf
        self._starting, self._mending = threading.Lock(), threading.Lock()
        self._request, self._for_refusal, self._for_region = _Request(), _Rarer(), _Rarer()

    @property
    def store(self) -> Any:
        """Waits only if there are no keys that still hold. It never raises."""
        if time.time() >= self._due:
            renewal = self._renewing(if_due=True)
            if time.time() >= self._expiry:
                self._await(renewal)
        self._request.began = time.monotonic()
        return self._store

    def fault(self, error: Exception) -> StoreFault:
        """What a request's exception means. It may have come from signing in."""
        if stores.NOT_SIGNED_IN in str(error):
            fault = self._failure or SignInFault("signing in has not ended", Outlook.PASSING)
        elif found := stores.sign_in_fault(self._kind, error):
            fault = found
        else:
            return fault_of(error)
        if isinstance(fault, NoKeys) and time.monotonic() >= self._settled_at:
            return SignInFault("the cloud's metadata service gives no keys", Outlook.PASSING)
        if fault.outlook is Outlook.UNKNOWN and time.monotonic() < self._doubted_until:
            return SignInFault(fault.cause, Outlook.PASSING)
        return SignInFault(fault.cause, fault.outlook)  # each thread raises its own

    def recover(self, used: Any, fault: StoreFault) -> bool:
        """Whether a request that failed so on the store `used` should be repeated at once.

        Call it on the thread that took `used`.
        """
        request = self._request
        is_repeat = request.began - request.repeated_at < _SOON_SECONDS
        request.repeats = request.repeats + 1 if is_repeat else 0
        if fault.outlook is Outlook.PASSING or request.repeats >= _REPEATS:
            return False
        with self._mending:
            if used is self._store and not self._moves(fault) and self._wants_keys(fault):
                time.sleep(max(0, self._renewed_at + _SOON_SECONDS - time.monotonic()))
                self._await(self._renewing())
        if used is self._store:
            return False
        request.repeated_at = time.monotonic()
        return True

    def _moves(self, fault: StoreFault) -> bool:
        """Whether the store has been pointed at another region."""
        if self._kind != "aws" or not region.may_be_wrong(fault) or not self._for_region.allows():
            return False
        was = self._region or self._setup.config.get("aws_region")
        found = region.by_header(self._setup.config)
        if found in (None, was):
            found = region.by_error(self._store)
        if found in (None, was):
            return False
        with self._starting:
            self._region = found
            self._store = stores.make(self._kind, self._setup, self._keys, found)
        return True

    def _wants_keys(self, fault: StoreFault) -> bool:
        has_new_files = _stamps(self._setup) != self._stamps
        was_tried = self._renewed_at > self._request.began and not (self._failure and self._keys)
        if has_new_files or was_tried:
            return has_new_files
        if not self._setup.renews:
            return False
        if (
            fault.code in _OF_STALE_KEYS
            or fault.status == 401
            or (fault.status, fault.code) == (400, "")
        ):
            self._expiry = 0.0 if self._setup.sign_in else self._expiry
            return True
        # Narrow keys get a 403 for each absent name, and a HEAD's does not say which it is.
        return fault.status == 403 and self._for_refusal.allows()

    def _lacks_region(self, setup: Setup) -> bool:
        return self._kind == "aws" and not self._region and "aws_region" not in setup.config

    def _renewing(self, if_due: bool = False) -> threading.Thread:
        """On a thread of its own, since a credential process may never end."""
        with self._starting:
            # Whether it has ended comes first, since it moves `_due` until then.
            if not self._renewal or (
                not self._renewal.is_alive() and (not if_due or time.time() >= self._due)
            ):
                self._renewal = threading.Thread(target=self._renew, daemon=True)
                self._renewal.start()
            return self._renewal

    def _await(self, renewal: threading.Thread) -> None:
        renewal.join(_WAIT_SECONDS)
        if renewal.is_alive():
            self._fail(SignInFault("signing in does not end", Outlook.PASSING))
            self._renewed_at = time.monotonic()

    def _renew(self) -> None:
        self._stamps = _stamps(self._setup)
        if variables.followed():
            variables.read_again()
            self._given = variables.settings(self._kind)
        try:
            setup = _SETUPS[self._kind](self._bucket, self._given)
            keys = setup.sign_in() if setup.sign_in else None
            if is_new := self._lacks_region(setup):
                self._region = region.by_header(setup.config) or "us-east-1"
            is_new |= setup.renews and not keys  # a store keeps the token that it got by itself
            self._adopt(setup, keys, is_new or (setup, keys) != (self._setup, self._keys))
        except SignInFault as fault:
            self._fail(fault)
        except Exception as error:  # of an SDK, whose words may quote a secret
            self._fail(SignInFault(f"cannot sign in: {type(error).__name__}", Outlook.UNKNOWN))
        self._renewed_at = time.monotonic()

    def _adopt(self, setup: Setup, keys: Keys | None, is_new: bool) -> None:
        with self._starting:
            if is_new:
                self._store = stores.make(self._kind, setup, keys, self._region)
            self._setup, self._keys, self._failure = setup, keys, None
        self._expiry = keys.expiry if keys and keys.expiry else math.inf
        life = self._expiry - time.time()
        self._due = time.time() + max(life - _AHEAD_SECONDS, life / 2, _SOON_SECONDS)
        self._settled_at = 0.0 if keys else self._settled_at

    def _fail(self, fault: SignInFault) -> None:
        """Keys that still hold stay in use."""
        self._failure, life = fault, self._expiry - time.time()
        if self._setup.sign_in:
            self._due = time.time() + min(max(life / 2, _SOON_SECONDS), 30)
        if self._keys and life <= 0:
            with self._starting:
                self._keys, self._doubted_until = None, time.monotonic() + _DOUBT_SECONDS
                self._store = stores.make(self._kind, self._setup, None, self._region)
