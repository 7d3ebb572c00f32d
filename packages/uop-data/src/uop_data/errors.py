"""What can be wrong with a file. All are `OSError`s, which a command line prints in one message."""


class DataError(OSError):
    """A file that cannot be had or cannot be used."""


class FetchError(DataError):
    """No source gave the right bytes. The message lists what each one did."""


class FormatError(DataError, ValueError):
    """A file that is cut short, or is not what it claims to be."""


class SourceError(Exception):
    """One source failed. It never leaves this package: `fetch` goes on to the next source."""
