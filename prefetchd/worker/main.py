"""The entry point of a worker for mounts."""

from typing import NoReturn

from .loop import Loop
from .serving import serve


def main() -> NoReturn:
    serve(Loop)
