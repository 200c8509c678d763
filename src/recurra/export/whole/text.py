"""A whole model's header, example and JavaScript. Its own names get in only as C names or JSON."""

from collections.abc import Sequence

from recurra.backends.cpu.hardware import Hardware
from recurra.export import javascript
from recurra.export.objects import ObjectFile, wasm_imports
from recurra.export.whole.interface import Array, ModelInterface

_EXAMPLE_FRAMES = 20


def _size(interface: ModelInterface, array: Array) -> str:
    """The name of the macro for an argument's number of elements."""
    return f"{interface.name}_{array.name}_size".upper()


def header(
    interface: ModelInterface,
    scratch_bytes: int,
    machine: Hardware,
    imports: Sequence[str],
    weight_dtype: str | None,
) -> str:
    name, arrays, newline = interface.name, [*interface.inputs, *interface.outputs], "\n"
    sizes = [
        f"#define {_size(interface, one)} {one.tensor.size} /* {list(one.tensor.shape)} */"
        for one in arrays
    ]
    arguments = [f"{name}_state *state"] * bool(interface.members) + ["void *scratch"]
    arguments += (
        f"{'const ' * (one in interface.inputs)}{one.c_type} *{one.name}" for one in arrays
    )
    members = [
        f"    {one.c_type} {one.name}[{one.tensor.size}]; /* {list(one.tensor.shape)} */"
        for one, _, _ in interface.members
    ]
    state = f"""
/* One stream's state. */
typedef struct {name}_state {{
{newline.join(members)}
}} {name}_state;

/* Fills the state with zeros. */
void {name}_reset({name}_state *state);
"""
    routines = f"\n * The compiler's own library supplies: {', '.join(imports)}." * bool(imports)
    return f"""\
/* A whole model, exported by Recurra for {machine.target.triple}, at the level {machine.isa.name}.
 * Weights: {weight_dtype or "float32"}.
 *
 * It allocates nothing, takes no lock and calls nothing else. Any number of threads may run it,
 * each on its own arguments. Scratch needs no alignment or initial value, and holds nothing
 * between calls. Arguments must not overlap.{routines}
 */
#ifndef RECURRA_{name}_H
#define RECURRA_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The elements of each argument, in row-major order. */
{newline.join(sizes)}
#define {name.upper()}_STEP_SCRATCH_BYTES {scratch_bytes}
{state if members else ""}
/* Runs one frame, and returns 0. If an index is out of range, or an integer reaches 2^24, it
 * returns 1: the outputs then mean nothing, and any state is as it was.
 */
int {name}_step({", ".join(arguments)});

#ifdef __cplusplus
}}
#endif

#endif
"""


def example(interface: ModelInterface, object_name: str) -> str:
    name, has_state = interface.name, bool(interface.members)
    arrays = [*interface.inputs, *interface.outputs]
    declarations = [f"static {name}_state state;\n"] * has_state
    declarations += (
        f"static {one.c_type} {one.name}[{_size(interface, one)}];\n" for one in arrays
    )
    filling = "".join(
        f"""
        for (int k = 0; k < {_size(interface, one)}; k++)
            {one.name}[k] = (float)((t + k) % 8) / 8;"""
        for one in interface.inputs
        if one.c_type == "float"
    )
    printing = "".join(
        f"""
    printf("{one.name}:");
    for (int k = 0; k < {_size(interface, one)} && k < 6; k++)
        printf(" %9.6f", (double){one.name}[k]);
    printf("\\n");"""
        for one in interface.outputs
    )
    arguments = ", ".join(["&state"] * has_state + ["scratch", *(one.name for one in arrays)])
    reset = f"\n    {name}_reset(&state);" * has_state
    return f"""\
/* Prints the outputs of the last of some made-up frames.
 *   cc {name}_example.c {object_name} -o example && ./example
 */
#include <stdio.h>

#include "{name}.h"

static char scratch[{name.upper()}_STEP_SCRATCH_BYTES];
{"".join(declarations)}
int main(void) {{{reset}
    for (int t = 0; t < {_EXAMPLE_FRAMES}; t++) {{{filling}
        if ({name}_step({arguments}))
            return 1;
    }}
{printing}
    return 0;
}}
"""


def javascript_module(interface: ModelInterface, scratch_bytes: int, code: ObjectFile) -> str:
    def described(one: Array) -> dict[str, object]:
        dtype = {"bool": "uint8"}.get(one.tensor.dtype, one.tensor.dtype)
        kind = f"{'Big' * (one.itemsize == 8)}{dtype.capitalize()}Array"
        return {"name": one.tensor.name, "kind": kind, "length": one.tensor.size}

    facts = {
        "name": interface.name,
        "pages": wasm_imports(code.content).pages,
        "inputs": list(map(described, interface.inputs)),
        "outputs": list(map(described, interface.outputs)),
        "states": [described(member.array) for member in interface.members],
        "stateBytes": interface.state_bytes,
        "scratch": scratch_bytes,
    }
    return javascript.source(facts, "frames.mjs")
