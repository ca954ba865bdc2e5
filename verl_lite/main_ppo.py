"""`python -m verl_lite.main_ppo OVERRIDES`: train."""

import sys

from verl_lite.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
