"""Errors that the user can act on. The command line prints these without a traceback."""


class InteropError(ValueError):
    """A file or module cannot be read or written. The message gives the cause and the remedy."""


class UnrecordedError(InteropError):
    """The file does not record something that changes the result."""


class UnsupportedError(InteropError):
    """The source has a feature that jaxrnn, or the target of an export, cannot express."""


class MissingExtraError(InteropError):
    """The format needs an optional package that is not installed."""
