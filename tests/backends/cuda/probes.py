"""Runs each function of the shim alone, so that a GPU can be compared with the emulator."""

import struct
from pathlib import Path

import ml_dtypes
import numpy as np

from recurra.backends.cuda.device import Kernel
from recurra.backends.cuda.source import handwritten

BLOCKS, THREADS = 4, 64
# For each kernel, the function behind each row of its result.
ROWS = [
    [
        *("indices", "block_barrier", "shuffle_xor", "pinned", "narrow float16"),
        *("narrow bfloat16", "widen", "round_to_tf32", "sigmoid"),
    ],
    ["mma float16"] * 4,
    ["mma bfloat16"] * 4,
    ["mma tf32"] * 4,
    ["cluster_barrier and mailboxes"] * 12,
    ["grid_signal, grid_poll and grid_load"] * 5,
]
MMA_TYPES = {1: np.float16, 2: ml_dtypes.bfloat16, 3: np.float32}
CLUSTER, GRID = 4, 5
SIGMOID_ERROR = 4e-7
_NAN_AS = {"narrow float16": np.float16, "narrow bfloat16": ml_dtypes.bfloat16}


def kernels(hardware):
    body = Path(__file__).with_suffix(".cu").read_text()
    return {
        probe: Kernel(
            f"probe {probe}",
            f"constexpr int PROBE = {probe}, BLOCKS = {BLOCKS}, THREADS = {THREADS};\n"
            + handwritten("shim")
            + body,
            THREADS,
            THREADS * 16 + 8,
            BLOCKS if probe == CLUSTER else 1,
            probe == GRID,
        )
        for probe in range(len(ROWS))
        if probe != CLUSTER or hardware.cluster_blocks >= BLOCKS
    }


def given(probe):
    """Small integers for `mma`, whose sums are then exact in any order; else hard numbers."""
    random = np.random.default_rng(probe)
    if dtype := MMA_TYPES.get(probe):
        count = 6 * THREADS * 4 // np.dtype(dtype).itemsize
        return random.integers(-8, 9, count).astype(dtype).view(np.uint32)
    numbers = random.standard_normal(6 * THREADS) * 10 ** random.uniform(-8, 2, 6 * THREADS)
    ties = [1 + k * 2.0**-bits for bits in (8, 11) for k in (1, 3)]
    edges = [0, np.inf, np.nan, 65504, 65519, 65520, 2.0**-25, 3 * 2.0**-25, 88, 89, 1e30, *ties]
    numbers[: 2 * len(edges)] = [*edges, *np.negative(edges)]
    return numbers.astype(np.float32).view(np.uint32)


def run(device, upload, download):
    """`upload` gives a device array with the bits of a uint32 array, and `download` undoes it."""
    results = {}
    for probe, kernel in kernels(device.launcher.hardware).items():
        names = np.array(ROWS[probe])
        shapes = (len(names), BLOCKS * THREADS), 32 + 4 * BLOCKS * THREADS
        arrays = [upload(given(probe)), *(upload(np.zeros(shape, np.uint32)) for shape in shapes)]
        arguments = struct.pack("=3Q", *map(device.address, arrays))
        device.launcher.launch(kernel, (BLOCKS, 1), arguments, device.stream())
        found = np.asarray(download(arrays[1])).view(np.uint32).reshape(shapes[0])
        results |= {name: found[names == name] for name in ROWS[probe]}
    return results


def numbers(name, bits):
    if dtype := _NAN_AS.get(name):
        return bits.astype(np.uint16).view(dtype).astype(np.float32)
    return bits.view(np.float32)


def disagreements(found, expected):
    """For each function, how it differs, or None. All NaNs count as equal."""
    report = {}
    for name, bits in expected.items():
        ours, theirs = numbers(name, bits), numbers(name, found[name])
        alike = (found[name] == bits) | (np.isnan(ours) & np.isnan(theirs))
        if name == "sigmoid":
            alike |= np.abs(ours - theirs) <= SIGMOID_ERROR
        report[name] = None
        if len(wrong := np.argwhere(~alike)):
            at = tuple(wrong[0])
            report[name] = (
                f"{len(wrong)} of {alike.size} differ; thread {at[1]} has "
                f"{found[name][at]:#010x}, expected {bits[at]:#010x}"
            )
    return report
