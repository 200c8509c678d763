"""What dispatch knows of a call. It is plain data, so any decision can be tested anywhere."""

from typing import NamedTuple

from recurra.stack.schedule import Schedule
from recurra.stack.spec import Spec

# What PyTorch is doing with a call, other than computing it.
WATCHERS = {
    "trace": "it is being traced",
    "scan": "it is in a step that scan records",
    "onnx": "it is being exported to ONNX",
    "transform": "it is under forward-mode AD or torch.func.functionalize",
    "batched": "its backward is under forward-mode AD or is_grads_batched",
    "graph": "its gradients are to be differentiated again (create_graph=True)",
    "second": "a second derivative was asked for",
}


def precision(dtype: str, tf32: bool) -> str:
    """What the CUDA kernels multiply in. `tf32` says that PyTorch allows it."""
    return "tf32" if tf32 and dtype == "float32" else dtype


class Rounding(NamedTuple):
    """PyTorch's leave to round the operands of a CPU call's products."""

    precision: str  # a `matmul_precision`
    casts: bool  # it comes from bfloat16 tensors or autocast, and not from the global setting
    stock: str  # the `Isa.bfloat16_dot` that PyTorch's kernels have, if any
    ours: str  # likewise


class Tensors(NamedTuple):
    """What only a call from PyTorch has."""

    spec: Spec
    dtype: str
    training: bool = False  # dropout is on
    gradients: bool = False
    arguments: tuple[str, ...] = ()  # of "packed", "lengths", "reset", "all_states", "recompute"
    tf32: bool = False  # PyTorch allows it for recurrent layers
    eager: bool = True  # nothing watches the tensors, or stands in for them
    compiling: bool = False
    single_step: bool = False  # it comes from an RNNCell, an LSTMCell or a GRUCell
    watcher: str | None = None  # a key of WATCHERS
    rounding: Rounding | None = None

    @property
    def precision(self) -> str:
        return precision(self.dtype, self.tf32)


class Request(NamedTuple):
    schedule: Schedule
    backend: str = "auto"
    algorithm: str = "auto"
    size: tuple[int, int] | None = None  # steps and batch, if they are known
    device: str = "cpu"  # the type of device that holds the data
    ordinal: int = 0  # which one
    tensors: Tensors | None = None  # None: NumPy arrays
