"""The rate and time left of a warm in progress."""

from collections import deque

_WINDOW_SECONDS = 5.0


class Speedometer:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def reset(self) -> None:
        self._samples.clear()

    def read(self, now: float, done: int, planned: int) -> tuple[int | None, int | None]:
        """Bytes a second, and seconds left. None until there is something to go by."""
        samples = self._samples
        if samples and done < samples[-1][1]:
            samples.clear()
        samples.append((now, done))
        while len(samples) > 2 and samples[1][0] < now - _WINDOW_SECONDS:
            samples.popleft()
        then, before = samples[0]
        if now - then < 0.1:
            return None, None
        rate = (done - before) / (now - then)
        return round(rate), round((planned - done) / rate) if rate else None
