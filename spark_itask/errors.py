"""What a task raises when it cannot go on. Each message names the cause and the way out."""

import reprlib
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: Any) -> str:
    """A user's record or key, short enough for a message."""
    return _brief.repr(value)


class CannotFitError(MemoryError):
    """One record, one key or one call needs more memory than the limit allows."""


class BrokenPromiseError(ValueError):
    """A function's output is not what its contract promises."""


class SpillError(OSError):
    """A spill could not be written, or did not come back as it was written."""
