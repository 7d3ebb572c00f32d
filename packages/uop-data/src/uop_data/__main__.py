"""`python -m uop_data mnist` does what `uop fetch mnist` does."""

from uop_data.command import main

if __name__ == "__main__":
    raise SystemExit(main())
