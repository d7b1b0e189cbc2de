"""Processes share a cache. They are killed and stopped, and it is copied, cleared and removed."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from .crowd import NAMES, ROOM
from .things import COST, Thing, blocks, clear, start, taken

_USER = "from tests.cache.crowd import main; main(*words)"


def assert_sound(cache):
    """Whatever it offers to link is right."""
    claim = cache.claim()
    for thing in (Thing(cache, name) for name in NAMES):
        for number in range(8):
            ((low, high),) = ranges = blocks(number, number + 1)
            if thing.entry.link(
                ranges, path := Path(claim.directory, f"{thing.path.name}{number}")
            ):
                assert path.read_bytes()[low:high] == thing.data[low:high]
    claim.close()


@pytest.mark.parametrize("seed", range(3))
def test_no_byte_is_wrong_no_claim_is_broken_and_the_size_is_kept(opening, stack, tmp_path, seed):
    def new_user():
        user = start(stack, _USER, directory, str(pick.random()), "yes" * is_removing)
        assert user.stdout.readline()
        return user

    def go_on(user, most=12):
        """Waits for steps that it has not made yet."""
        os.set_blocking(user.stdout.fileno(), False)
        seen.update((user.stdout.buffer.read() or b"").decode().split())
        os.set_blocking(user.stdout.fileno(), True)
        for _ in range(pick.randint(2, most)):
            line = user.stdout.buffer.readline()
            assert line, "it has failed"
            seen.add(line.decode().strip())

    def kill():
        (user := users.pop(0)).kill()
        assert user.wait() == -9
        users.append(new_user())

    def stop():
        (user := users[0]).send_signal(signal.SIGSTOP)
        go_on(users[1], 2)
        user.send_signal(signal.SIGCONT)

    def clear_beside():
        """While one is stopped at whatever it was doing."""
        users[0].send_signal(signal.SIGSTOP)
        clear(directory)
        users[0].send_signal(signal.SIGCONT)

    def copy():
        place = tmp_path / f"copy-{pick.random()}"
        subprocess.run(["cp", "-a", directory, place], capture_output=True)
        assert_sound(opening(ROOM, place))

    pick, directory, seen = random.Random(seed), tmp_path / "cache", set()
    for is_removing in (True, False):
        users = [new_user() for _ in range(3)]
        seen.clear()
        events = [kill, stop, copy, clear_beside] * 3
        events += [lambda: shutil.rmtree(directory, ignore_errors=True)] * 3 * is_removing
        for event in pick.sample(events, len(events)):
            event()
            for user in users:
                go_on(user)
        while not seen >= {"linked", "claimed", "filled", "read", "cleared"}:
            go_on(users[0])
        for user in users:
            user.kill()
            assert user.wait() == -9
        if is_removing:  # in which some files may have gone and others not, with the ledger there
            assert_sound(opening(ROOM))
            shutil.rmtree(directory)
    cache = opening(ROOM)
    assert taken(directory) <= cache.used <= ROOM * COST
    assert_sound(cache)
    Thing(cache, "to be evicted", 1).fill()
    last = Thing(cache := opening(ROOM), "last", ROOM)
    claim = cache.claim()
    assert claim.admit([[(last.entry, last.whole)]]) and last.fill() == last.size
    claim.close()
    left = {path.name.partition(".")[0] for path in directory.glob("objects/*/*")}
    assert left == {last.path.name} and not os.listdir(directory / "views")
    assert clear(directory).cleared == ROOM * COST
    assert cache.used == 0 and not list(directory.glob("objects/*/*"))
