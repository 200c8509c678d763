"""The libraries whose models `accelerate` knows. Each is one module, and one row here."""

from recurra.torch.libraries import keras, sb3, torch_nn, transformers
from recurra.torch.libraries.interface import Library

__all__ = ["LIBRARIES", "Library"]

# torch.nn is last, so that a part which is also a module goes by its own library's name for it.
LIBRARIES: tuple[Library, ...] = (keras, sb3, transformers, torch_nn)
