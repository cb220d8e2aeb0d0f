"""Errors that the user can act on. The command line prints these without a traceback."""


class InteropError(ValueError):
    """A file or module cannot be read or written. The message gives the cause and the remedy."""


class UnrecordedError(InteropError):
    """The file does not record something that changes the result."""


class UnsupportedError(InteropError):
    """The source has a feature that jaxrnn, or the target of an export, cannot express."""


class MissingExtraError(InteropError):
    """The format needs an optional package that is not installed."""


def cannot_express(target: str, feature: str, able: str) -> UnsupportedError:
    """`able` names the targets that have the feature."""
    return UnsupportedError(f"{target} cannot express {feature}. Export to {able} instead.")


def damaged(what: object, cause: Exception | str) -> InteropError:
    detail = cause if isinstance(cause, str) else in_brief(cause)
    return InteropError(f"{what} is truncated or damaged ({detail}). Download or save it again.")


def in_brief(error: Exception) -> str:
    """The class and the first line of an exception from code that is not ours."""
    lines = (line.strip() for line in str(error).splitlines())
    # A TensorFlow session puts where the error arose before what it is.
    first = next((line for line in lines if line and "Graph execution error" not in line), "")
    return f"{type(error).__name__}: {first[:300]}"
