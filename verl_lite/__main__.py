"""`python -m verl_lite` is `verl-lite`."""

import sys

from verl_lite.cli.main import main

sys.exit(main())
