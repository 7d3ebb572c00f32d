"""`python -m uop_ir` is the `uop` command."""

import sys

from uop_ir.cli import main

if __name__ == "__main__":
    sys.exit(main())
