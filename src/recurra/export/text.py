"""The C header and the example program. Of a user's text, only checked C names get in here."""

from collections.abc import Sequence

from recurra.backends.cpu.hardware import Hardware
from recurra.export.interface import Interface, Scratch, identifier
from recurra.stack.spec import output_sizes

_EXAMPLE_STEPS = 20


def header(
    interface: Interface,
    scratch: Scratch,
    machine: Hardware,
    imports: Sequence[str],
    may_fail: bool = False,
) -> str:
    spec, name, number = interface.spec, interface.name, interface.number
    upper, cell = name.upper(), getattr(spec.cell, "__name__", type(spec.cell).__name__)
    members = [f"    {number} {s.name}[{interface.passes}][{s.width}];" for s in interface.states]
    shapes = [
        f" *   {i.name}{'' if i.is_fixed else '[steps]'}[{i.width}]" for i in interface.inputs
    ]
    if spec.output_len:
        shapes.append(f" *   y[min(steps, {spec.output_len})][{spec.output_size}], the last steps")
    else:
        shapes.append(f" *   y[steps][{spec.output_size}]")
    if len(sizes := output_sizes(spec)) > 1:
        shapes.append(
            f" * Each step of y has outputs of {', '.join(map(str, sizes))} numbers, in turn."
        )
    if may_fail:
        shapes.append(" * A result of 1, not 0, says that a look-up's index was outside its table.")
        shapes.append(" * Then y and the state mean nothing.")
    result = "int" if may_fail else "void"
    arguments = ", ".join(
        [f"{name}_state *state", "void *scratch"]
        + [f"const {number} *{item.name}" for item in interface.inputs]
        + [f"{number} *y"]
    )
    if interface.has_step:
        step = f"""/* A sequence of one step. */
#define {upper}_STEP_SCRATCH_BYTES {scratch.step}
{result} {name}_step({arguments});"""
    else:
        step = f"/* There is no {name}_step: a reverse pass needs the whole sequence. */"
    growth = f" + {scratch.sequence_per_step} * (size_t)(steps)" * bool(scratch.sequence_per_step)
    newline = "\n"
    routines = f"\n * The compiler's own library supplies: {', '.join(imports)}." * bool(imports)
    return f"""\
/* Exported by Recurra for {machine.target.triple}, at the level {machine.isa.name}.
 * Cell: {identifier(cell)}. Layers: {spec.num_layers}, {spec.direction}. \
Weights: {spec.weight_dtype or spec.dtype}.
 *
 * These functions allocate nothing, take no lock and call nothing else. Any number of threads may
 * run them, each on its own state and scratch. Scratch needs no alignment or initial value, and
 * holds nothing between calls. Arguments must not overlap.{routines}
 */
#ifndef RECURRA_{name}_H
#define RECURRA_{name}_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {upper}_INPUT_SIZE {spec.input_size}
#define {upper}_OUTPUT_SIZE {spec.output_size}

/* One stream's state. Each member is [layer * directions + direction][unit]. */
typedef struct {name}_state {{
{newline.join(members)}
}} {name}_state;

/* Gives the state its initial values. */
void {name}_reset({name}_state *state);

{step}

/* Goes on from the state, and leaves the final state in it.
{newline.join(shapes)}
 */
#define {upper}_SEQUENCE_SCRATCH_BYTES(steps) ({scratch.sequence}{growth})
{result} {name}_sequence({arguments}, size_t steps);

#ifdef __cplusplus
}}
#endif

#endif
"""


def example(interface: Interface, object_name: str) -> str:
    spec, name, number = interface.spec, interface.name, interface.number
    upper, kept = name.upper(), min(spec.output_len or _EXAMPLE_STEPS, _EXAMPLE_STEPS)
    arrays = ", ".join(f"{item.name}[STEPS][{item.width}]" for item in interface.inputs)
    filling = "".join(
        f"""
        for (int k = 0; k < {item.width}; k++)
            {item.name}[t][k] = ({number})((t + k) % 8) / 8;"""
        for item in interface.inputs
    )

    def inputs(step: str) -> str:
        return ", ".join(
            f"{item.name}[{0 if item.is_fixed else step}]" for item in interface.inputs
        )

    stepping = f"""
    {name}_reset(&state);
    for (int t = 0; t < STEPS; t++)
        {name}_step(&state, scratch, {inputs("t")}, y[0]);
    show("steps:   ", y[0]);
"""
    return f"""\
/* Prints the last output for a made-up input.
 *   cc {name}_example.c {object_name} -o example && ./example
 */
#include <stdio.h>

#include "{name}.h"

#define STEPS {_EXAMPLE_STEPS}

static {name}_state state;
static char scratch[{upper}_SEQUENCE_SCRATCH_BYTES(STEPS)]; /* a step needs no more than this */
static {number} {arrays}, y[{kept}][{upper}_OUTPUT_SIZE];

static void show(const char *label, const {number} *output) {{
    printf("%s", label);
    for (int k = 0; k < {upper}_OUTPUT_SIZE && k < 6; k++)
        printf(" %9.6f", (double)output[k]);
    printf("\\n");
}}

int main(void) {{
    for (int t = 0; t < STEPS; t++) {{{filling}
    }}

    {name}_reset(&state);
    {name}_sequence(&state, scratch, {inputs("0")}, y[0], STEPS);
    show("sequence:", y[{kept - 1}]);
{stepping if interface.has_step else ""}    return 0;
}}
"""
