"""What the planner knows of a GPU."""

from typing import NamedTuple

OLDEST = 80  # the compute capability that brought `mma` on bfloat16 and TF32
MAX_REGISTERS = 255  # for each thread
MAX_ARGUMENT_BYTES = 32764


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    cluster_blocks: int  # in the largest cluster; 1 before sm_90
    cooperative: bool = True


A100 = Gpu("A100", 80, 108, 163 << 10, 1)
H100 = Gpu("H100", 90, 132, 227 << 10, 16)
