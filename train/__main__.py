"""`python -m train` is the `memconv` command in a checkout. Imports are relative, as the wheel renames the package."""

import sys

from .cli import main

sys.exit(main())
