"""TOML files to settings. Touches no mount: paths are only spelled out, never resolved."""

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli

from ..errors import ConfigError, UsageError, suggestion
from ..model import Limits, Policy
from . import options
from .sockets import socket_path
from .units import parse_duration

MAX_CONFIG_BYTES = 4 << 20
_STAGED_SECONDS = 12 * 3600.0


@dataclass(frozen=True, slots=True)
class DaemonSettings:
    socket: str = field(default_factory=socket_path)
    state_dir: str = "/var/lib/prefetchd"
    poll: float = 1.0
    jitter: float = 0.0
    metrics: tuple[str, int] | None = None
    hold_ttl: float = 86400.0
    max_hold_ttl: float = 7 * 86400.0
    max_holds_per_user: int = 64


@dataclass(frozen=True, slots=True)
class Config:
    daemon: DaemonSettings
    mounts: Mapping[str, Limits]  # by path
    policies: tuple[Policy, ...]


def _path(value: object) -> str:
    written = options.text(value).strip()
    if not written.startswith(("/", "~")) and "://" not in written:
        raise UsageError(f'"{written}" is relative; write a path that starts with / or ~')
    return options.absolute_path(written)


def _address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([^\s\[\]]*)\]?:([0-9]{1,5})", str(value).strip())
    if not match or not 0 < int(match[2]) < 65536:
        raise UsageError(f'expected HOST:PORT, such as "127.0.0.1:9753", not {value!r}')
    return match[1] or "0.0.0.0", int(match[2])


_DAEMON: dict[str, options.Parser] = {
    "socket": _path,
    "state_dir": _path,
    "poll": options.quantity(parse_duration, "10ms"),
    "jitter": options.quantity(parse_duration, "0s"),
    "metrics": _address,
    "hold_ttl": options.quantity(parse_duration, "1s"),
    "max_hold_ttl": options.quantity(parse_duration, "1s"),
    "max_holds_per_user": options.integer(0),
}
_SECTIONS = {
    "daemon": _DAEMON,
    "mounts": {"path": _path} | options.parsers_of(options.LIMITS),
    "tables": {"path": _path, "priority": options.integer(-(10**9), 10**9)}
    | {"staged": options.switch, "staged_for": options.quantity(parse_duration, "1s")}
    | options.parsers_of(options.SELECTION),
}


def load_config(path: str) -> Config:
    """Reads `path`, then the `*.toml` files in the `conf.d` beside it, in order of name."""
    path = options.absolute_path(path)
    daemon: dict[str, Any] = {}
    mounts: dict[str, Limits] = {}
    policies: list[Policy] = []
    defined_in: dict[str, str] = {}
    for file in dict.fromkeys([path, *_drop_ins(path)]):
        try:
            for section, label, values in _sections(_read(file)):
                if section == "daemon":
                    daemon |= values
                    continue
                if defined_in.setdefault(label, file) != file:
                    raise UsageError(f"[{label}] is also in {defined_in[label]}; rename one")
                if "path" not in values:
                    raise UsageError(f'{label}: no path; add path = "/..."')
                if section == "tables":
                    policies.append(_policy(label, values))
                elif (place := values.pop("path")) in mounts:
                    raise UsageError(f"{label}.path: another mount has this path; keep one")
                else:
                    mounts[place] = Limits(**values)
        except UsageError as error:
            raise ConfigError(f"{file}: {error}", file) from None
    return Config(DaemonSettings(**daemon), mounts, tuple(policies))


def _policy(label: str, values: dict[str, Any]) -> Policy:
    path, priority = values.pop("path"), values.pop("priority", 0)
    if "staged_for" in values and not values.get("staged"):
        raise UsageError(f"{label}.staged_for has no effect without staged = true; give both")
    seconds = values.pop("staged_for", _STAGED_SECONDS)
    staged = seconds if values.pop("staged", False) else None
    values.setdefault("missing_columns", "warn")
    selection = options.checked_selection(values, lambda key: f"{label}.{key}")
    return Policy(label.removeprefix("tables."), path, selection, priority, staged=staged)


def _drop_ins(path: str) -> list[str]:
    directory = os.path.join(os.path.dirname(path), "conf.d")
    try:
        names = sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ConfigError(f"{directory}: {error.strerror}", directory) from None
    return [f"{directory}/{n}" for n in names if n.lower().endswith(".toml") and n[0] != "."]


def _read(path: str) -> dict[str, Any]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}; name a readable config file") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError("over the limit of 4 MiB; is this the right file?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        raise UsageError("not UTF-8 text; save it as UTF-8") from None
    lines = re.split(r"\r\n?|\n", text)
    try:
        return tomli.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        # In ASCII, which shows up a no-break space or a curly quote.
        number = re.search(r"at line (\d+)", str(error))
        line = f" in {lines[int(number[1]) - 1][:80]!a}" if number else ""
        hint = 'write [section] or key = "value", with straight quotes and plain spaces'
        raise UsageError(f"not valid TOML: {error}{line}; {hint}") from None


def _sections(document: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """Each section's kind, its label such as `tables.clips`, and its parsed values."""
    found = []
    for section, body in _keys(document, "the file").items():
        if section not in _SECTIONS:
            raise UsageError(f"{section}: unknown section; {suggestion(section, _SECTIONS)}")
        if section == "daemon":
            bodies = {section: body}
        elif isinstance(body, dict) and all(isinstance(value, dict) for value in body.values()):
            bodies = {f"{section}.{name}": value for name, value in body.items()}
        else:
            raise UsageError(f"{section}: give each one a name, as in [{section}.NAME]")
        for label, values in bodies.items():
            place = (label + ".").__add__
            parsed = options.parse_values(_keys(values, label), _SECTIONS[section], place)
            found.append((section, label, parsed))
    return found


def _keys(values: object, label: str) -> dict[str, Any]:
    """`values` with `Exclude-Columns` spelled `exclude_columns`."""
    if not isinstance(values, dict):
        raise UsageError(f"{label}: expected a section, as in [{label}]")
    plain: dict[str, Any] = {}
    for key, value in values.items():
        if (name := key.strip().lower().replace("-", "_")) in plain:
            raise UsageError(f"{label}: {name} is given twice; keep one")
        plain[name] = value
    return plain
