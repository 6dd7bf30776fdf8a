"""Lets `python -m stepkit` stand for the `stepkit` command."""

import sys

from stepkit.cli.main import main

sys.exit(main())
