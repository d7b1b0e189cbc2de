"""The daemon's life: start, signals, reload and the watchdog."""

import logging
import resource
import signal
import socket
from dataclasses import replace
from typing import TYPE_CHECKING

import trio

from ..control import server
from ..errors import ConfigError
from ..settings.config import Config, load_config
from ..settings.options import absolute_path
from ..system.notify import notify, watchdog_seconds
from .fleet import Fleet
from .holds import Holds
from .requests import Requests

if TYPE_CHECKING:
    from ..control.metrics import Metrics

log = logging.getLogger(__name__)
_FIXED_AT_START = ("socket", "state_dir", "metrics")


def run_daemon(config_path: str, socket_path: str | None) -> None:
    """Returns after SIGTERM or SIGINT."""
    config_path = absolute_path(config_path)
    config = load_config(config_path)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with server.listening(absolute_path(socket_path or config.daemon.socket)) as listener:
        holds, metrics = Holds(config.daemon.state_dir), None
        if config.daemon.metrics:
            from ..control.metrics import Metrics

            metrics = Metrics(config.daemon.metrics)
        trio.run(_serve, config_path, config, holds, listener, metrics)


async def _serve(
    path: str, config: Config, holds: Holds, listener: socket.socket, metrics: "Metrics | None"
) -> None:
    def reload() -> list[str]:
        try:
            new = load_config(path)
        except ConfigError as error:
            log.error("keeping the old config: %s", error)
            raise
        fixed = {key: getattr(config.daemon, key) for key in _FIXED_AT_START}
        stale = [key for key, value in fixed.items() if getattr(new.daemon, key) != value]
        warnings = [f"daemon.{key} changes only when the daemon restarts" for key in stale]
        for warning in warnings:
            log.warning("%s", warning)
        fleet.config = replace(new, daemon=replace(new.daemon, **fixed))
        fleet.apply(holds.all)
        log.info("reloaded %s: policies=%d", path, len(new.policies))
        return warnings

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            fleet = Fleet(nursery, config)
            if metrics:
                fleet.on_count = metrics.count
                metrics.follow(fleet.statuses, fleet.mount_counters)
            fleet.apply(holds.all)
            nursery.start_soon(server.serve, listener, Requests(fleet, holds, reload).handle)
            nursery.start_soon(_keep_house, fleet, holds)
            log.info("listening on %s: policies=%d", listener.getsockname(), len(config.policies))
            notify("READY=1")
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                try:
                    reload()
                except ConfigError:
                    continue  # it is logged
            notify("STOPPING=1")
            log.info("stopping")
            nursery.cancel_scope.cancel()


async def _keep_house(fleet: Fleet, holds: Holds) -> None:
    """Runs on the event loop, so systemd's watchdog fires if that is ever blocked."""
    watchdog = watchdog_seconds()
    while True:
        if watchdog:
            notify("WATCHDOG=1")
        fleet.follow_mounts()
        holds.catch_up()
        if expired := holds.expire():
            fleet.apply(holds.all)
            for hold in expired:
                log.info("table=%s hold=%s expired", hold.name, hold.id)
        await trio.sleep(min(1.0, (watchdog or 3) / 3))
