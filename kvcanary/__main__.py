"""`python -m kvcanary`."""

from .cli import main

raise SystemExit(main())
