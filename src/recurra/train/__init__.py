"""Training from NumPy in three steps: `forward`, then `backward_data` and `backward_weights`."""

from recurra.train.calls import forward, tape_size, workspace_size
from recurra.train.initial import initial_weights
from recurra.train.tape import DataGradients, Tape

__all__ = ["DataGradients", "Tape", "forward", "initial_weights", "tape_size", "workspace_size"]
