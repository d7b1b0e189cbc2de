"""The rate and time left of a warm in progress."""

from collections import deque

_WINDOW_SECONDS = 5.0


class Speedometer:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def reset(self) -> None:
        self._samples.clear()

    def sample(self, now: float, done: int) -> None:
        samples = self._samples
        if samples:
            then, before = samples[-1]
            if done < before or (done == before and then < now - _WINDOW_SECONDS):
                samples.clear()  # this is another warm, or it begins again after a rest
        samples.append((now, done))
        while len(samples) > 2 and samples[1][0] < now - _WINDOW_SECONDS:
            samples.popleft()

    def estimate(self, now: float, done: int, planned: int) -> tuple[int | None, int | None]:
        """Bytes a second, and seconds left. None until there is something to go by."""
        if not (samples := self._samples) or done < samples[-1][1]:
            return None, None
        then, before = max((s for s in samples if s[0] < now - _WINDOW_SECONDS), default=samples[0])
        if now - then < 0.1:
            return None, None
        rate = (done - before) / (now - then)
        return round(rate), round((planned - done) / rate) if rate else None

    def read(self, now: float, done: int, planned: int) -> tuple[int | None, int | None]:
        self.sample(now, done)
        return self.estimate(now, done, planned)
