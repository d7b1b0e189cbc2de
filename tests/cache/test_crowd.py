"""Processes share a cache while they are killed and stopped, and it is copied and cleared."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from .crowd import NAMES, ROOM
from .things import COST, Thing, blocks, start, taken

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
def test_no_byte_is_wrong_or_lost_and_the_size_is_kept(opening, stack, tmp_path, seed):
    def new_user():
        user = start(stack, _USER, directory, str(pick.random()))
        assert user.stdout.readline()
        return user

    def go_on(user, most=12):
        """Waits for steps that it has not made yet."""
        os.set_blocking(user.stdout.fileno(), False)
        seen.update((user.stdout.buffer.read() or b"").decode().split())
        os.set_blocking(user.stdout.fileno(), True)
        for _ in range(pick.randint(2, most)):
            assert user.stdout.buffer.readline(), "it has failed"

    def kill():
        (user := users.pop(0)).kill()
        assert user.wait() == -9
        users.append(new_user())

    def stop():
        (user := users[0]).send_signal(signal.SIGSTOP)
        go_on(users[1], 2)
        user.send_signal(signal.SIGCONT)

    def copy():
        place = tmp_path / f"copy-{pick.random()}"
        subprocess.run(["cp", "-a", directory, place], capture_output=True)
        assert_sound(opening(ROOM, place))

    pick, directory, seen = random.Random(seed), tmp_path / "cache", set()
    users = [new_user() for _ in range(3)]
    for is_clearing in (True, False):
        events = [kill, stop, copy] * 3
        events += [lambda: shutil.rmtree(directory, ignore_errors=True)] * 3 * is_clearing
        for event in pick.sample(events, len(events)):
            event()
            for user in users:
                go_on(user)
        while not seen >= {"linked", "filled", "read"}:
            go_on(users[0])
        for user in users:
            user.kill()
            assert user.wait() == -9
        if is_clearing:  # in which some files may have gone and others not, with the ledger there
            assert_sound(opening(ROOM))
            shutil.rmtree(directory)
            users = [new_user() for _ in range(3)]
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
