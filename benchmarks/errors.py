"""The failures that the benchmark expects, and reports without a traceback."""


class InputError(Exception):
    """Something is wrong with an option or a file. The message says what."""


class CannotRun(Exception):
    """A peer has the op, but not for this case. The message says why."""


class NotInstalled(CannotRun):
    """A peer's package is missing."""
