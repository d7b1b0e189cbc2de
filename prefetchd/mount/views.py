"""The views that the mount makes for a keeper's jobs, since only a file's owner may link it."""

import base64
import contextlib
import json
import os
import re
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import trio

from ..cache import Cache, Claim
from ..cache.views import View
from ..ranges import Ranges, merge, total
from ..system.source import is_under
from .kept import KeptBlocks

_HANDOVER_SECONDS = 10.0  # for the job to take the lock
_TEND_SECONDS = 0.25
_SWEEP_SECONDS = 2.0
_REST_FACTOR = 20
_LINKS = "links.jsonl"  # so that a mount that is started again goes on with them


class _Part(NamedTuple):
    key: bytes
    size: int
    ranges: Ranges


class _Link(NamedTuple):
    target: str  # on the mount
    parts: dict[str, _Part]


@dataclass(slots=True)
class _Made:
    view: View
    claim: Claim | None = None
    made_at: float = field(default_factory=time.monotonic)
    pending: dict[str, _Link] = field(default_factory=dict)
    linked: dict[str, _Link] = field(default_factory=dict)
    pieces: dict[str, bytes] = field(default_factory=dict)  # of small files, until all have come


def _parsed(links: dict[str, Any]) -> dict[str, _Link]:
    def part(key: str, size: int, spans: list[list[int]]) -> _Part:
        if len(raw := bytes.fromhex(key)) != 16:
            raise ValueError(key)
        return _Part(raw, int(size), merge((int(start), int(stop)) for start, stop in spans))

    return {
        name: _Link(str(target), {inner: part(*own) for inner, own in parts.items()})
        for name, (target, parts) in links.items()
    }


class Views:
    """`system/attributes.py` describes the requests. One thread at a time does the work."""

    def __init__(self, cache: Cache, kept: KeptBlocks, point: str) -> None:
        self._cache, self._kept, self._point = cache, kept, point
        self._made: dict[str, _Made] = {}  # by directory
        self._thread = trio.CapacityLimiter(1)
        self._some = trio.Event()
        self._swept_at = 0.0

    async def answer(self, request: list[Any]) -> dict[str, Any]:
        """A request of the wrong shape raises ValueError or TypeError."""
        try:
            return await trio.to_thread.run_sync(self._answer, *request, limiter=self._thread)
        except OSError as error:
            return {"error": error.strerror}
        finally:
            self._some.set()

    async def give_back(self) -> None:
        """A job reads through the mount again where a keeper now needs the room."""
        if self._made:
            with contextlib.suppress(OSError, ValueError):
                await trio.to_thread.run_sync(self._give_back, limiter=self._thread)

    async def tend(self) -> NoReturn:
        await trio.to_thread.run_sync(self._resume, limiter=self._thread)
        while True:
            if not self._made:
                self._some = trio.Event()
                await self._some.wait()
            started = trio.current_time()
            with contextlib.suppress(RuntimeError, MemoryError, OSError):  # tried again shortly
                await trio.to_thread.run_sync(self._tend, limiter=self._thread)
            busy = any(made.pending for made in list(self._made.values()))
            rest = min(_REST_FACTOR * (trio.current_time() - started), 5 * _SWEEP_SECONDS)
            with trio.move_on_after(max(_TEND_SECONDS if busy else _SWEEP_SECONDS, rest)):
                self._some = trio.Event()
                await (trio.sleep_forever() if busy else self._some.wait())

    def _answer(self, verb: str, subject: Any, details: Any = None) -> dict[str, Any]:
        if verb == "make":
            claim = self._cache.claim()
            self._made[claim.directory] = new = _Made(View(claim.directory), claim)
            new.view.let_in(int(subject))
            return {"directory": claim.directory}
        if (made := self._made.get(subject)) is None:
            return {"error": "that view is gone"}
        if verb == "write":
            name, piece, is_last = details
            made.pieces[name] = made.pieces.get(name, b"") + base64.b64decode(piece)
            if is_last:
                made.view.write(name, made.pieces.pop(name))
        elif verb == "point":
            for name, target in details.items():
                made.view.point(name, self._on_the_mount(target))
        elif verb == "link":
            links = _parsed(details)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with open(os.open(f"{subject}/{_LINKS}", flags, 0o600), "w") as file:
                file.write(json.dumps(details) + "\n")
            made.pending |= links
            self._link(made, links)
        else:
            raise ValueError(verb)
        return {}

    def _on_the_mount(self, target: str) -> str:
        if not is_under(os.path.normpath(target), self._point):
            raise ValueError(target)
        return target

    def _resume(self) -> None:
        views = f"{self._cache.directory}/views"
        with contextlib.suppress(OSError):
            for token in filter(re.compile(r"\w+").fullmatch, os.listdir(views)):
                made = _Made(View(f"{views}/{token}"))
                with contextlib.suppress(OSError, ValueError):
                    with open(f"{made.view.directory}/{_LINKS}") as file:
                        self._made[made.view.directory] = made
                        for line in file:
                            made.pending |= _parsed(json.loads(line))

    def _tend(self) -> None:
        now = time.monotonic()
        for made in self._made.values():
            if made.claim and now > made.made_at + _HANDOVER_SECONDS:
                claim, made.claim = made.claim, None
                claim.close()
        if now > self._swept_at + _SWEEP_SECONDS:
            self._swept_at = now
            self._cache.sweep()
            self._made = {path: made for path, made in self._made.items() if os.path.isdir(path)}
        for made in self._made.values():
            self._link(made, dict(made.pending))

    def _is_kept(self, link: _Link) -> bool:
        return all(self._kept.keeps(part.key, part.ranges) for part in link.parts.values())

    def _link(self, made: _Made, links: dict[str, _Link]) -> None:
        """Only what is kept, since a link would hold room that no budget has counted."""
        for name, link in links.items():
            if self._kept.has_keeper and not self._is_kept(link):
                continue
            contents = {
                inner: (self._cache.entry(key, size, f"{link.target}/{inner}".rstrip("/")), ranges)
                for inner, (key, size, ranges) in link.parts.items()
            }
            if made.view.link(name, contents):
                made.linked[name] = made.pending.pop(name)

    def _give_back(self) -> None:
        unkept = [
            (made, name, link)
            for made in self._made.values()
            for name, link in made.linked.items()
            if self._kept.has_keeper and not self._is_kept(link)
        ]
        held = {part for _, _, link in unkept for part in link.parts.values()}
        if self._kept.bytes + sum(total(part.ranges) for part in held) > self._cache.capacity:
            for made, name, link in unkept:
                made.view.point_again(name, self._on_the_mount(link.target))
                made.pending[name] = made.linked.pop(name)
