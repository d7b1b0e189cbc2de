"""Versions that running jobs have asked to keep warm. The only thing that the daemon stores."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

from ..core.requests import Key, Pin
from ..errors import ConfigError, DeniedError, PrefetchError, UsageError
from ..model import Policy
from ..settings.config import DaemonSettings
from ..settings.units import format_duration
from . import jobs

log = logging.getLogger(__name__)

FORMAT = 1
MAX_ID_LENGTH = 256
_LIVE_SECONDS = 60  # how far ahead a live hold says that it expires
_TYPES = (str, int, str, str, int, str | None, int | float)


class Hold(NamedTuple):
    id: str
    uid: int
    name: str
    path: str
    version: int
    branch: str | None
    expires: float  # seconds since 1970
    job: Policy | None = None  # if it is of a job's own selection, and not of a policy's
    since: float = 0.0  # when its version was first asked for, which ranks it among jobs

    @property
    def key(self) -> Key:
        return Key(self.name, self.path, Pin(self.version, self.branch))

    @property
    def use(self) -> tuple[object, ...]:
        """What a live hold has in common with itself after a restart."""
        return self.id, self.uid, self.path, self.version, self.branch

    def stored(self) -> dict[str, Any]:
        """A release that knows no `job` passes over it, and finds no policy of that name."""
        return {**self._asdict(), "job": self.job and jobs.to_json(self.job)}

    def to_json(self) -> dict[str, Any]:
        expires = datetime.fromtimestamp(self.expires, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {"id": self.id, "version": self.version, "expires": expires, "uid": self.uid}


def _from_stored(entry: dict[str, Any]) -> Hold:
    hold = Hold(*(entry[name] for name in Hold._fields[: len(_TYPES)]))
    hold = hold._replace(since=float(entry.get("since", 0)))
    try:
        job = jobs.from_json(entry["job"], hold.path, hold.uid) if entry.get("job") else None
    except UsageError as error:
        raise ValueError(error) from None
    return hold._replace(name=job.name, job=job) if job else hold


class Holds:
    """A new hold is on disk before it takes effect."""

    def __init__(self, state_dir: str) -> None:
        self._path = os.path.join(state_dir, "holds.json")
        self._earlier: dict[tuple[object, ...], float] = {}  # `since` of the last run's live holds
        self._timed: tuple[Hold, ...] = self._load()
        self._live: dict[object, list[Hold]] = {}
        self._unstored = False

    @property
    def all(self) -> tuple[Hold, ...]:
        expires = time.time() + _LIVE_SECONDS
        live = (hold._replace(expires=expires) for own in self._live.values() for hold in own)
        return (*self._timed, *live)

    @contextlib.contextmanager
    def living(self, new: list[Hold], settings: DaemonSettings) -> Iterator[None]:
        """Holds that last as long as a connection. Their client asks again after a restart."""
        self._check_count([*self.all, *new], new[0].uid, settings)
        self._live[token := object()] = [
            hold._replace(since=min(self._earlier.pop(hold.use, hold.since), hold.since))
            for hold in new
        ]
        if any(hold.job for hold in new):  # only its age is stored, so a failure refuses nothing
            self._unstored = True
            self.catch_up()
        try:
            yield
        finally:
            del self._live[token]

    def checked_ttl(self, id_: str, ttl: float | None, settings: DaemonSettings) -> float:
        if not 0 < len(id_) <= MAX_ID_LENGTH or not id_.isprintable():
            raise UsageError(f"a hold's id is 1 to {MAX_ID_LENGTH} printable characters")
        if ttl is None:
            return min(settings.hold_ttl, settings.max_hold_ttl)
        if not 0 < ttl <= settings.max_hold_ttl:
            longest = format_duration(settings.max_hold_ttl)
            raise UsageError(f"--ttl must be above 0 and at most {longest} (max_hold_ttl)")
        return ttl

    def with_added(self, new: list[Hold], settings: DaemonSettings) -> tuple[Hold, ...]:
        """Taking a hold again, with the same id on the same table, renews or moves it."""
        replaced = {hold[:4] for hold in new}
        holds = (*(hold for hold in self._timed if hold[:4] not in replaced), *new)
        if len(holds) > len(self._timed):
            self._check_count([*holds, *self.all[len(self._timed) :]], new[0].uid, settings)
        return holds

    @staticmethod
    def _check_count(holds: list[Hold], uid: int, settings: DaemonSettings) -> None:
        if sum(hold.uid == uid for hold in holds) > (limit := settings.max_holds_per_user):
            raise DeniedError(f"a user may have {limit} holds (max_holds_per_user); release one")

    def add(self, new: list[Hold], settings: DaemonSettings) -> None:
        self._store(self.with_added(new, settings))

    def release(self, id_: str, uid: int, is_admin: bool) -> int:
        named = [hold for hold in self._timed if hold.id == id_]
        own = {hold for hold in named if is_admin or hold.uid == uid}
        if named and not own:
            raise DeniedError(
                f'the hold "{id_}" is another user\'s; only they or root may release it'
            )
        if own:  # even if the disk is full: room that a job has given up must not stay taken
            self._timed, self._unstored = (
                tuple(hold for hold in self._timed if hold not in own),
                True,
            )
            if error := self.catch_up():
                log.warning("%s; hold=%s would come back if the daemon restarted now", error, id_)
        return len(own)

    def catch_up(self) -> PrefetchError | None:
        """Stores the releases that could not be stored when they were made."""
        try:
            if self._unstored:
                self._store(self._timed)
        except PrefetchError as error:
            return error
        return None

    def expire(self) -> list[Hold]:
        """The file is left as it is: expired holds are skipped when it is read."""
        now = time.time()
        expired = [hold for hold in self._timed if hold.expires <= now]
        self._timed = tuple(hold for hold in self._timed if hold.expires > now)
        return expired

    def _load(self) -> tuple[Hold, ...]:
        try:
            with open(self._path, "rb") as file:
                document = json.load(file)
            if document["format"] != FORMAT:
                problem = f"has format {document['format']}, and this prefetchd knows {FORMAT}"
                raise ConfigError(f"{self._path} {problem}; upgrade, or move it away", self._path)
            holds = list(map(_from_stored, document["holds"]))
            self._earlier = {h.use: h.since for h in map(_from_stored, document.get("live", ()))}
            if not all(all(map(isinstance, hold, _TYPES)) and hold.to_json() for hold in holds):
                raise ValueError("a field has the wrong type")
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except OSError as error:
            problem = f"{error.strerror}; set state_dir under [daemon]"
            raise ConfigError(f"{self._path}: {problem}", self._path) from None
        except (ValueError, LookupError, TypeError, OverflowError, AttributeError) as error:
            self._set_aside(error)
            return ()
        return tuple(hold for hold in holds if hold.expires > time.time())

    def _set_aside(self, cause: Exception) -> None:
        aside = f"{self._path}.damaged-{int(time.time())}"
        try:
            os.rename(self._path, aside)
        except OSError as error:
            problem = f"is damaged and cannot be moved away: {error.strerror}"
            raise ConfigError(f"{self._path} {problem}", self._path) from None
        log.error(
            "%s is damaged (%r); it is kept as %s, and no holds apply", self._path, cause, aside
        )

    def _store(self, holds: tuple[Hold, ...]) -> None:
        directory, staged = os.path.dirname(self._path), f"{self._path}.new"
        live = [hold.stored() for own in self._live.values() for hold in own if hold.job]
        document = {"format": FORMAT, "holds": [hold.stored() for hold in holds], "live": live}
        try:
            os.makedirs(directory, exist_ok=True)
            with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump(document, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            os.replace(staged, self._path)
            fd = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            problem = f"cannot store holds in {directory}: {error.strerror}"
            raise PrefetchError(f"{problem}; set state_dir under [daemon]", directory) from None
        self._timed, self._unstored = holds, False
