"""A store's settings from variables, some of which a file may give, and give anew."""

import logging
import os
import re
import threading
from pathlib import Path

from ...errors import UsageError
from ...settings.storage import is_secret, variables_read

log = logging.getLogger(__name__)
# As systemd reads an EnvironmentFile.
_LINE = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w*)[ \t]*=[ \t]*"""
    r"""(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|((?:[^\n\\]|\\.)*))""",
    re.MULTILINE | re.DOTALL | re.ASCII,
)
_lock = threading.Lock()
_file: str | None = None
_from_file: dict[str, str] = {}


def settings(store: str) -> dict[str, str]:
    """A line end would go into a header, so each is stripped."""
    with _lock:
        found = {key: os.environ[name].strip() for key, name in variables_read(store).items()}
    return {key: value for key, value in found.items() if value}


def _unescaped(text: str, escaped: str) -> str:
    return re.sub(rf"\\\n|\\({escaped})", r"\1", text)


def _read(path: str) -> dict[str, str]:
    try:
        text = Path(path).read_text("utf-8-sig")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8; write it as lines of NAME=VALUE")
    return {
        name: single + _unescaped(double, r'["\\`$]') + _unescaped(bare.strip(), ".")
        for name, single, double, bare in _LINE.findall(text)
    }


def _take(found: dict[str, str]) -> None:
    """A file that is being written may lack its end, so only keys are ever taken away."""
    with _lock:
        for name in filter(is_secret, _from_file.keys() - found.keys() if found else ()):
            os.environ.pop(name, None)
        os.environ.update({k: value for k, value in found.items() if os.environ.get(k) != value})
        _from_file.update(found)


def follow(path: str) -> None:
    """Sets this process's variables from a file, which need not exist yet."""
    global _file
    _take(_read(path))
    _file = path


def followed() -> str | None:
    return _file


def read_again() -> None:
    try:
        _take(_read(_file) if _file else {})
    except UsageError as error:
        log.warning("%s", error)
