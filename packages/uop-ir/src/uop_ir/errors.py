"""The errors that a user's mistake can cause. The command line prints them with no traceback."""

from __future__ import annotations


class UopError(Exception):
    """A problem with a program, a setting or the machine, and not a bug of ours."""


class InvalidGraphError(UopError, ValueError):
    """A node or graph that breaks a static rule."""


class SettingError(UopError, ValueError):
    """An option or environment variable with a value that it cannot have."""


class StageError(UopError):
    """A stage that cannot be loaded, or that returned something malformed."""


class CompilerError(UopError):
    """There is no C compiler, or it did not build what it was given."""


class FaultError(UopError):
    """An error met while a program ran. `code` is that of the failed check, if there was one."""

    def __init__(self, message: str, code: int | None = None, kind: str = "value") -> None:
        super().__init__(message)
        self.code, self.kind = code, kind
