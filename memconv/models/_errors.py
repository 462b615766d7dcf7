"""The error for a file that a trained model cannot be read from or applied to."""


class UnreadableError(ValueError):
    """An image or a run folder is missing, damaged or past a limit. The message names it."""
