"""The error for a tensor that does not fit its layer."""


class ArgumentError(ValueError, RuntimeError):
    """torch.nn's layers raise one or the other, and callers' handlers must go on working."""
