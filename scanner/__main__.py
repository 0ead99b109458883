"""The entry point of `python -m scanner`."""

import sys

from scanner.cli import main

sys.exit(main())
