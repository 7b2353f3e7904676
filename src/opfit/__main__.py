"""`python -m opfit`."""

import sys

from opfit.cli import main

sys.exit(main())
