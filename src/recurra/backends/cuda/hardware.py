"""What the planner knows of a GPU."""

from typing import NamedTuple

OLDEST = 80  # the compute capability that brought `mma` on bfloat16 and TF32
MAX_REGISTERS = 255  # for each thread
MAX_ARGUMENT_BYTES = 32764
MAX_RECORDS = 1 << 30  # steps times rows, which the kernels count in 32 bits
CLUSTER_SIZES = (2, 4, 8, 16)


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    # How many clusters run at once, with a multiprocessor for each block, for each of
    # CLUSTER_SIZES that runs at all. A cluster lies within one group of multiprocessors.
    clusters: tuple[int, ...] = ()
    cooperative: bool = True

    @property
    def cluster_blocks(self) -> int:
        """In the largest cluster; 1 before sm_90."""
        return 1 << len(self.clusters)


# For planning with no GPU. The counts of clusters differ from chip to chip, and these are a guess.
A100 = Gpu("A100", 80, 108, 163 << 10)
H100 = Gpu("H100", 90, 132, 227 << 10, (66, 32, 15, 7))
