"""Builds C programs around exported nets, and runs them: natively, or under qemu-user."""

import platform
import subprocess

import numpy as np

import nets
import oracles
from recurra.export import c_library

STRICT = ["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wl,--fatal-warnings"]
EMULATORS = {
    "x86_64-linux-gnu": "qemu-x86_64",
    "aarch64-linux-gnu": "qemu-aarch64",
    "arm-linux-gnueabihf": "qemu-arm",
    "riscv64-linux-gnu": "qemu-riscv64",
}
NATIVE = f"{platform.machine()}-linux-gnu"

# Reads the state and the inputs, and writes the output and the state: of the sequence call, and
# then of the step calls. Every array lies between guards, scratch is misaligned and full of NaNs,
# and the caller rounds upwards.
_HARNESS = """
#include <assert.h>
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

static struct { unsigned char *start; size_t size; } taken[16];
static int count;

static void *take(size_t size, size_t shift) {
    unsigned char *start = memset(malloc(size + 256), 255, size + 256);
    start += 64 + shift;
    taken[count].start = start, taken[count++].size = size;
    return start;
}

static void *given(size_t size) {
    void *array = take(size, 0);
    assert(fread(array, 1, size, stdin) == size);
    return array;
}

int main(void) {
    volatile float one = 1, tiny = 1e-30f, small = 1e-10f;
    net_state *first = (net_state *)(FRESH ? take(sizeof *first, 0) : given(sizeof *first));
    net_state *state = (net_state *)take(sizeof *state, 0);
    NUMBER *y = (NUMBER *)take(sizeof *y * KEPT * NET_OUTPUT_SIZE, 0), INPUTS;
    if (FRESH) net_reset(first);
    fesetround(FE_UPWARD);
    *state = *first;
    net_sequence(state, take(NET_SEQUENCE_SCRATCH_BYTES(STEPS), 1), ARGUMENTS(0), y, STEPS);
    fwrite(y, sizeof *y, KEPT * NET_OUTPUT_SIZE, stdout);
    fwrite(state, sizeof *state, 1, stdout);
#ifdef NET_STEP_SCRATCH_BYTES
    void *scratch = take(NET_STEP_SCRATCH_BYTES, 1);
    assert(NET_STEP_SCRATCH_BYTES <= NET_SEQUENCE_SCRATCH_BYTES(1));
    y = (NUMBER *)take(sizeof *y * NET_OUTPUT_SIZE, 0);
    for (int t = 0; t < STEPS; t++) {
        memset(scratch, 255, NET_STEP_SCRATCH_BYTES);
        net_step(first, scratch, ARGUMENTS(t), y);
        if (t >= STEPS - KEPT) fwrite(y, sizeof *y, NET_OUTPUT_SIZE, stdout);
    }
    fwrite(first, sizeof *first, 1, stdout);
#endif
    assert(one + tiny > one && tiny * small != 0);
    while (count--)
        for (int k = 0; k < 64; k++)
            assert((taken[count].start[-1 - k] & taken[count].start[taken[count].size + k]) == 255);
    return 0;
}
"""


def build(folder, *sources, target=NATIVE, flags=("-std=c99",), compiler="gcc"):
    static = [] if target == NATIVE or "-shared" in flags else ["-static"]
    command = [f"{target}-{compiler}", *STRICT, *flags, *static, *sources, "-lm", "-o", "program"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return folder / "program"


def execute(program, target=NATIVE, cpu=None, data=b""):
    """`cpu` is qemu's name for a processor that has no more than the level under test."""
    emulator = [EMULATORS[target], "-cpu", cpu] if cpu else []
    done = subprocess.run([*emulator, program], input=data, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(net, folder, x, state=None, inputs=None, *, target=NATIVE, cpu=None):
    """`(y, state)` of the `net.o` in the folder, shaped as the net's for a batch of one row.

    Step calls, if there are any, must give the same bits as the sequence call.
    """
    spec, arrays, steps = net.spec, [x, *(inputs or {}).values()], len(x)
    kept, numbered = min(spec.output_len or steps, steps), list(enumerate(arrays))
    macros = {
        "NUMBER": {"float32": "float", "float64": "double"}[spec.dtype],
        "FRESH": int(state is None),
        "STEPS": steps,
        "KEPT": kept,
        "INPUTS": ", ".join(f"*a{k} = (NUMBER *)given({a.nbytes})" for k, a in numbered),
        "ARGUMENTS(t)": ", ".join(f"a{k} + t * {a.shape[-1]}" for k, a in numbered),
    }
    (folder / "harness.c").write_text(_HARNESS)
    flags = ["-std=c99", *(f"-D{name}={text}" for name, text in macros.items())]
    program = build(folder, "harness.c", "net.o", target=target, flags=flags)
    output = execute(program, target, cpu, b"".join(a.tobytes() for a in (*(state or ()), *arrays)))
    whole, *stepped = np.frombuffer(output, spec.dtype).reshape(
        1 + (spec.direction == "forward"), -1
    )
    for other in stepped:
        np.testing.assert_array_equal(other, whole)
    passes = spec.num_layers * spec.directions
    shapes = [(kept, 1, spec.output_size), *((passes, 1, width) for width in spec.state_sizes)]
    parts = np.split(whole, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    y, *final = (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
    return y, tuple(final)


class _Quantizing:
    """A matrix that rounds its operand to 8 bits."""

    def __init__(self, matrix):
        self.matrix = matrix

    def __matmul__(self, vector):
        scale = np.abs(vector).max() / 127
        return self.matrix @ (np.rint(vector / scale) * scale)


def check(net, folder, *, target=NATIVE, isa=None, cpu=None):
    """Exports the net, and compares two whole blocks and three more steps with the oracle's.

    With int8, a rounding that falls the other way changes all later steps. So the sequence is held
    to the error of quantizing, and one step of the one layer to an oracle that quantizes as well.
    """
    c_library(net, folder, target=None if target == NATIVE else target, isa=isa)
    spec, x, state = net.spec, nets.random_input(net, 19, 1), nets.random_state(net, 1)
    result, rounds = run(net, folder, x, state, target=target, cpu=cpu), spec.weight_dtype == "int8"
    nets.assert_close(result, oracles.run(spec, net.weights, x, state), 4 / 127 if rounds else None)
    if rounds:

        def step(cell, w, *values):
            quantizing = w | {"weight_hh": _Quantizing(w["weight_hh"])}
            return oracles.STEPS[type(cell).__name__](cell, quantizing, *values)

        expected = oracles.run(spec, net.weights, x[:1], state, step=step)
        got = run(net, folder, x[:1], state, target=target, cpu=cpu)
        nets.assert_close(got, expected, 2 * spec.input_size**0.5 / 32767)  # x has 16 bits
    return x, state, result
