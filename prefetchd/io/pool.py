"""One mount's reading threads. Every read, planning included, is a task of some batch here."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .slots import take_slot

Task = Callable[[], None]

_TICK_SECONDS = 0.05
_IDLE_SECONDS = 5.0
_SLOT_SECONDS = 0.05  # how long a thread keeps a slot before other processes get a chance at it
_thread = threading.local()


class Cancelled(Exception):
    """The work is no longer wanted."""


@dataclass(slots=True, eq=False)
class Lane:
    """One table's place in the queue, and its sign of life."""

    priority: int = 0
    urgent: bool = False  # goes first, and during a pause
    tick: Task = lambda: None  # called while waiting; raises to abandon the wait
    beat: float = 0.0  # when it last made progress, or had a good reason not to
    calls: dict[int, float] = field(default_factory=dict)  # the same for each running task

    def alive(self) -> float:
        self.beat = now = time.monotonic()
        if (thread := threading.get_ident()) in self.calls:
            self.calls[thread] = now
        return now

    def silent_seconds(self, now: float) -> float:
        return now - min([self.beat, *self.calls.values()])


class Batch:
    """Tasks that succeed or fail together. A task may add more."""

    def __init__(self, lane: Lane, width: int = 1024, planning: bool = False) -> None:
        self.lane = lane
        self.width = width  # the most tasks at once
        self.rank = (not lane.urgent, -lane.priority, not planning)
        self.cancelled = False
        self.running = 0
        self.finished = 0
        self._open = 0  # running tasks, and iterators not yet used up
        self._error: BaseException | None = None
        self._pools: set[Pool] = set()
        self._lock = threading.Lock()
        self._quiet = threading.Event()
        self._quiet.set()

    def add(self, pool: "Pool", tasks: Iterable[Task], first: bool = False) -> None:
        """`tasks` is iterated under the pool's lock, so it must not block."""
        self.count(1)
        self._pools = self._pools | {pool}
        pool.enqueue(self, iter(tasks), first)

    def count(self, change: int) -> None:
        with self._lock:
            self._open += change
            if not self._open:
                self._quiet.set()
            elif self._error is None and self._quiet.is_set():
                self._quiet.clear()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._error = self._error or error
            self._quiet.set()
        self.cancel()

    def widen(self, width: int) -> None:
        self.width = width
        for pool in self._pools:
            pool.wake()

    def cancel(self) -> None:
        """Drops what has not started. A call into a mount cannot be stopped."""
        self.cancelled = True
        for pool in self._pools:
            pool.drop(self)

    def done_within(self, seconds: float) -> bool:
        return self._quiet.wait(seconds)

    def wait(self) -> None:
        """Returns when every task has, or raises the first error."""
        try:
            while not self._quiet.wait(_TICK_SECONDS):
                if not self.lane.calls:  # queued behind others: alive as long as they are
                    self.lane.beat = max([self.lane.beat, *(pool.beat for pool in self._pools)])
                self.lane.tick()
        except BaseException:
            self.cancel()
            raise
        if self._error is not None:
            raise self._error


def current_batch() -> Batch | None:
    """The batch whose task this thread is running."""
    return getattr(_thread, "batch", None)


class Pool:
    def __init__(self, device: str, concurrency: int, rate: int | None, paused: bool) -> None:
        self._device = device
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[Batch, deque[Iterator[Task]]] = {}  # least recently served first
        self._threads = 0
        self._idle = 0
        self._link_free_at = 0.0
        self.beat = time.monotonic()
        self.configure(concurrency, rate, paused)

    def configure(self, concurrency: int, rate: int | None, paused: bool) -> None:
        self.concurrency, self._rate, self.paused = concurrency, rate, paused
        self.wake()

    def enqueue(self, batch: Batch, tasks: Iterator[Task], first: bool) -> None:
        with self._changed:
            if not batch.cancelled:
                queue = self._queues.setdefault(batch, deque())
                queue.insert(0 if first else len(queue), tasks)
                self._call_for_help()

    def drop(self, batch: Batch) -> None:
        with self._changed:
            self._queues.pop(batch, None)

    def wake(self) -> None:
        with self._changed:
            self._call_for_help()

    def pace(self, size: int) -> None:
        """Called by a task before it fetches `size` bytes. Waits for the rate and for a resume."""
        batch = current_batch()
        assert batch is not None
        start_at, cost = time.monotonic(), size / self._rate if self._rate else 0.0
        if cost:
            with self._changed:
                # Paid for in advance. The small credit makes up for oversleeping.
                start_at = self._link_free_at = max(self._link_free_at, start_at - 0.05) + cost
        while not batch.cancelled:
            self.beat = now = batch.lane.alive()
            if now >= start_at and (batch.lane.urgent or not self.paused):
                return
            time.sleep(min(start_at - now, _TICK_SECONDS) if now < start_at else _TICK_SECONDS)
        with self._changed:
            self._link_free_at -= cost
        raise Cancelled

    def _next_batch(self) -> Batch | None:
        best = None
        for batch in self._queues:
            ready = batch.running < batch.width and (batch.lane.urgent or not self.paused)
            if ready and (best is None or batch.rank < best.rank):
                best = batch
        return best

    def _call_for_help(self) -> None:
        if self._next_batch() is None:
            return
        if self._idle:
            self._changed.notify()
        elif self._threads < self.concurrency:
            self._threads += 1
            threading.Thread(target=self._work, name="reader", daemon=True).start()

    def _take(self) -> tuple[Batch, Task] | None:
        with self._changed:
            while self._threads <= self.concurrency and (batch := self._next_batch()):
                queue = self._queues.pop(batch)
                task = next(queue[0], None)
                if task is None:
                    queue.popleft()
                if queue:
                    self._queues[batch] = queue
                batch.count(1 if task else -1)
                if task:
                    batch.running += 1
                    batch.lane.calls[threading.get_ident()] = time.monotonic()
                    self._call_for_help()
                    return batch, task
        return None

    def _await_work(self) -> bool:
        with self._changed:
            while self._threads <= self.concurrency:
                if self._next_batch():
                    return True
                self._idle += 1
                woken = self._changed.wait(_IDLE_SECONDS)
                self._idle -= 1
                if not woken and not self._next_batch():
                    break
            self._threads -= 1
            self._changed.notify()
            return False

    def _work(self) -> None:
        while self._await_work():
            try:
                slot = take_slot(self._device, self.concurrency)
            except OSError:  # out of descriptors for now
                slot = None
            if slot is None:
                time.sleep(0.003)
                continue
            with slot:
                until = time.monotonic() + _SLOT_SECONDS
                while taken := self._take():
                    self._run(*taken)
                    if self.beat > until:
                        break

    def _run(self, batch: Batch, task: Task) -> None:
        _thread.batch = batch
        try:
            task()
        except BaseException as error:
            batch.fail(error)
        _thread.batch = None
        with self._changed:
            self.beat = batch.lane.beat = time.monotonic()
            batch.running -= 1
            del batch.lane.calls[threading.get_ident()]
            batch.finished += 1
        batch.count(-1)
