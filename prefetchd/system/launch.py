"""The command line that runs one of our functions in a new Python process."""

import os
import sys

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_running(module: str, function: str) -> list[str]:
    """The process finds this copy of prefetchd, and nothing in its working directory."""
    start = f"import sys; sys.path.append(sys.argv[1]); from {module} import {function} as f; f()"
    return [sys.executable, "-P", "-c", start, _HOME]
