"""Our exceptions. Each names the cause, the user's line or argument, and the remedy."""


class SparseJitError(Exception):
    """The base of all errors that sparse-jit raises."""


class ArgumentError(SparseJitError, ValueError):
    """An argument or an option that cannot be right."""


class OptionError(SparseJitError, TypeError):
    """An option that does not exist."""


class TooDenseError(SparseJitError):
    """A dense array that would exceed `max_dense_bytes`."""


class CapacityError(SparseJitError):
    """A sparse result whose entries have no room, or no known bound."""


class CompileError(SparseJitError):
    """A failure of the kernel compiler, or of its installation."""
