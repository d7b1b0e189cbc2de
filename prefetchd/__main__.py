"""`python -m prefetchd`."""

from .cli import main

raise SystemExit(main())
