"""Writes a net's C library: an object file, a header and an example."""

import logging
import os
from pathlib import Path

from recurra.backends.cpu import hardware
from recurra.backends.cpu.program import CpuProgram
from recurra.base.checks import check_type
from recurra.export import targets, text
from recurra.export.code import Code, EmbeddedWeights
from recurra.export.interface import Interface
from recurra.jit import elf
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
) -> tuple[Path, Path, Path]:
    """Writes `name.o`, with the code and weights, `name.h` and `name_example.c`, and lists them.

    `name` also starts every C name. `target` is a Linux triple, such as "aarch64-linux-gnu", and
    `isa` one of its CPU levels. With no target, both are this machine's.
    """
    check_type("net", net, Net)
    if reason := hardware.obstacle():
        raise RuntimeError(f"weights are packed by the CPU back end, and {reason}")
    interface, machine = Interface(net.spec, name), targets.machine(target, isa)
    code = Code(interface, machine, _packed(net, interface, machine))
    folder = Path(directory)
    files = paths(folder, name)
    contents = (
        _compiled(code, machine),
        text.header(interface, code.scratch, machine).encode(),
        text.example(interface).encode(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_files(list(zip(files, contents, strict=True)))
    logger.info("exported %s for %s at %s", name, machine.target.triple, machine.isa.name)
    return files


def paths(folder: Path, name: str) -> tuple[Path, Path, Path]:
    return folder / f"{name}.o", folder / f"{name}.h", folder / f"{name}_example.c"


def _packed(net: Net, interface: Interface, machine: hardware.Hardware) -> EmbeddedWeights:
    """Packs the weights for the target's instruction set, with code that runs on the host."""
    program = CpuProgram(interface.schedule, machine._replace(target=hardware.host().target))
    tables = program.tables()
    if tables.packed_bytes > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"the packed weights take {tables.packed_bytes / 2**20:,.1f} MiB; "
            f"the limit of an export is {_MAX_WEIGHT_BYTES >> 20} MiB"
        )
    return EmbeddedWeights(program.pack(net.weights).tobytes(), tables.packed_offsets)


def _compiled(code: Code, machine: hardware.Hardware) -> bytes:
    from recurra.jit import compiler  # LLVM is imported only when it is needed

    data = compiler.compile_object(str(code.module), machine.target, fold=True)
    if imports := [s.name for s in elf.symbols(data) if s.name and not s.section]:
        raise RuntimeError(f"on {machine.target.triple}, this net's code would call {imports}")
    return data
