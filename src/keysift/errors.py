"""The errors that keysift adds to Python's own."""


class FrozenError(RuntimeError):
    """A write to a frozen container. Call `unfreeze()` first."""
