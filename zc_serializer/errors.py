"""What reading a shuffle can raise, besides the errors of the user's own classes."""


class DamagedError(ValueError):
    """A handle or segment is truncated, changed, or from an interpreter that does not fit."""
