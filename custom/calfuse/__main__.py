"""`python -m calfuse`, for where the `calfuse` command is not on the path."""

from calfuse.cli import main

raise SystemExit(main())
