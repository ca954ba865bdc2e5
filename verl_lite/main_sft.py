"""`python -m verl_lite.main_sft OVERRIDES`: supervised fine-tuning."""

import sys

from verl_lite.cli.sft import main

if __name__ == "__main__":
    sys.exit(main())
