"""The one exception and the one warning that RDK raises on purpose."""


class RdkError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user."""


class RdkWarning(UserWarning):
    """The work went on, but its result may not be what the user expects."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
