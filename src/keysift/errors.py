"""The errors that keysift adds to Python's own."""


class FrozenError(RuntimeError):
    """A write to a frozen container. Call `unfreeze()` first."""


class FormatError(ValueError):
    """A file or pickle that is damaged, not keysift's, or from a newer release."""
