"""What can be wrong with a model, or with a call of one."""

from uop_ir import UopError


class ModelError(UopError, ValueError):
    """A file that is cut, malformed or past a limit, or a node that its operands do not fit."""


class UnsupportedError(UopError, NotImplementedError):
    """A valid model that needs an op, an attribute or a type that uop lacks."""


class InputError(UopError, ValueError, TypeError):
    """An input with the wrong name, shape or dtype."""
