"""Writes a net's C library: an object file, a header and an example."""

import itertools
import logging
import os
from pathlib import Path

from recurra.backends.cpu import hardware
from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.program import CpuProgram
from recurra.base.checks import check_type
from recurra.export import axes_blocks, javascript, objects, targets, text
from recurra.export.code import Code, EmbeddedWeights
from recurra.export.interface import Interface
from recurra.net.net import Net
from recurra.storage.atomic import write_files

logger = logging.getLogger("recurra")
_MAX_WEIGHT_BYTES = 1 << 29  # code reaches its weights by 32-bit offsets, beside the user's data


def c_library(
    net: Net,
    directory: str | os.PathLike[str],
    *,
    name: str = "net",
    target: str | None = None,
    isa: str | None = None,
) -> tuple[Path, ...]:
    """Writes `name.o`, with the code and weights, `name.h` and `name_example.c`, and lists them.

    `name` also starts every C name. `target` is a platform, such as "aarch64-linux-gnu" or
    "cortex-m4", and `isa` one of its CPU levels. With no target, both are this machine's. For
    "wasm32" the object is `name.wasm`, and a fourth file, `name.mjs`, runs it from JavaScript.
    """
    check_type("net", net, Net)
    if reason := hardware.obstacle():
        raise RuntimeError(f"weights are packed by the CPU back end, and {reason}")
    interface, machine = Interface(net.spec, name), targets.machine(target, isa)
    code = Code(interface, machine, _packed(net, interface, machine))
    folder = Path(directory)
    files = paths(folder, name, target)
    compiled = objects.compiled(code.module, machine.target)
    contents = [
        compiled.content,
        text.header(interface, code.scratch, machine, compiled.imports, code.may_fail).encode(),
        text.example(interface, files[0].name).encode(),
    ]
    if files[-1].suffix == ".mjs":
        contents.append(javascript.module(interface, code.scratch, compiled).encode())
    folder.mkdir(parents=True, exist_ok=True)
    write_files(list(zip(files, contents, strict=True)))
    logger.info("exported %s for %s at %s", name, machine.target.triple, machine.isa.name)
    return files


def paths(folder: Path, name: str, target: str | None) -> tuple[Path, ...]:
    suffix = targets.platform(target).suffix
    endings = [suffix, ".h", "_example.c", *([".mjs"] if suffix == ".wasm" else [])]
    return tuple(folder / (name + ending) for ending in endings)


def _packed(net: Net, interface: Interface, machine: hardware.Hardware) -> EmbeddedWeights:
    """Packs the weights for the target's instruction set, with code that runs on the host."""
    if interface.schedule.has_axes:
        options = net.weights, net.spec.dtype, machine, interface.has_step
        scans = [axes_blocks.embedded(one, *options) for one in interface.schedule.passes]
        parts = [scan.weights + bytes(-len(scan.weights) % LINE) for scan in scans]
        *starts, size = itertools.accumulate(map(len, parts), initial=0)
        _check_size(size)
        return EmbeddedWeights(b"".join(parts), starts, scans)
    program = CpuProgram(interface.schedule, machine._replace(target=hardware.host().target))
    tables = program.tables()
    _check_size(tables.packed_bytes)
    return EmbeddedWeights(program.pack(net.weights).tobytes(), tables.packed_offsets)


def _check_size(size: int) -> None:
    if size > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"the packed weights take {size / 2**20:,.1f} MiB; "
            f"the limit of an export is {_MAX_WEIGHT_BYTES >> 20} MiB"
        )
