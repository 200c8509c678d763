"""The error for a tensor that does not fit its layer."""


class ArgumentError(ValueError, RuntimeError):
    """A tensor does not fit its layer. It has both bases, since torch.nn raises either."""
