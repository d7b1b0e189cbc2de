"""The profiles in ~/.aws, read as people save them, and without the SDK."""

import configparser
import io
import os
from pathlib import Path

from .setup import SignInFault

Sections = dict[str, dict[str, str]]  # by their names in a config file, such as "profile lab"


def files() -> tuple[str, str]:
    return (
        os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")),
        os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
    )


def _parser() -> configparser.RawConfigParser:
    return configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))


def read() -> Sections:
    """Both files as one."""
    found: Sections = {}
    for path, prefix in zip(files(), ("", "profile "), strict=True):
        parser = _parser()
        try:
            parser.read_string(Path(path).read_text("utf-8-sig"))
        except OSError:
            continue
        except (configparser.Error, UnicodeError):  # whose message would quote a line, keys and all
            raise SignInFault(f"{path} is not an AWS settings file in UTF-8; mend it") from None
        for written in parser.sections():
            name = " ".join(f"{prefix}{written}".split())
            found.setdefault("profile default" if name == "default" else name, {}).update(
                parser[written]
            )
    return found


def as_text(sections: Sections) -> str:
    parser, text = _parser(), io.StringIO()
    parser.read_dict(sections)
    parser.write(text)
    return text.getvalue()
