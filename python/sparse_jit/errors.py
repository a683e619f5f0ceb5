"""The exceptions of sparse-jit. Each names the cause, the user's line or argument, and a remedy."""


class SparseJitError(Exception):
    """The base class of all errors that sparse-jit raises.

    Each error names the cause, your line or argument, and the remedy. A problem that is found only
    while a program runs, such as too small an `nse`, arrives as `jax.errors.JaxRuntimeError` with
    our message, perhaps only when the result is read.
    """


class ArgumentError(SparseJitError, ValueError):
    """An argument or an option has an invalid value."""


class OptionError(SparseJitError, TypeError):
    """An option does not exist, or an argument has the wrong type."""


class TooDenseError(SparseJitError):
    """A dense array would exceed `max_dense_bytes`."""


class CapacityError(SparseJitError):
    """The entries of a sparse result exceed its capacity, or have no known bound."""


class CompileError(SparseJitError):
    """The kernel compiler failed, or is not installed correctly."""
