"""`python -m train` is the `memconv` command."""

import sys

from train.cli import main

sys.exit(main())
