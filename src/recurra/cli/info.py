"""`recurra info`: what Recurra makes of this machine."""

import json
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from recurra import __version__
from recurra.backends import dispatch
from recurra.backends.cpu.hardware import host, supported
from recurra.backends.dispatch import gpu, record
from recurra.base.system import system
from recurra.base.threads import get_num_threads
from recurra.cli.benchmark.contenders import installed_peers
from recurra.cli.common.output import JsonFlag
from recurra.jit import cache


def info(as_json: JsonFlag = False) -> None:
    """Show the CPU, instruction set, threads, back ends and cache."""
    facts = machine()
    sizes = [path.stat().st_size for path in cache.directory().rglob("*") if path.is_file()]
    obstacles = {name: dispatch.missing(name) for name in dispatch.BACKENDS}
    facts |= {
        "gpu": None if obstacles["cuda"] else gpu.launcher(0).model.name,
        "backends": {name: reason or "ready" for name, reason in obstacles.items()},
        "cache": {"directory": str(cache.directory()), "files": len(sizes), "bytes": sum(sizes)},
    }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    rows = {
        "Recurra": f"{facts['recurra']} (llvmlite {facts['llvmlite']}, NumPy {facts['numpy']})",
        **_processor(facts),
        "GPU": _gpu(facts["gpu"]),
        "Threads": str(facts["threads"]),
        "Back ends": "\n".join(f"{name}: {state}" for name, state in facts["backends"].items()),
        "Cache": f"{cache.directory()} ({len(sizes)} files, {decimal(sum(sizes))})",
        "Peers for bench": ", ".join(f"{n} {v}" for n, v in facts["peers"].items()) or "none",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)


def _processor(facts: dict[str, Any]) -> dict[str, str]:
    if not facts["isa"]:
        return {"CPU": facts["cpu"], "Instruction set": "none that Recurra's kernels can use"}
    return {
        "CPU": f"{facts['cpu']}, {facts['l2_bytes'] // 1024} KiB of L2 a core",
        "Instruction set": f"{facts['isa']}, {8 * facts['vector_bytes']}-bit vectors",
    }


def _gpu(name: str | None) -> str:
    if name is None:
        return "none that Recurra's kernels can use"
    if passed := record.read(gpu.record_path(0)):
        return f"{name}; the kernels passed in {', '.join(passed)}"
    return f"{name}; run `recurra gpu-check` to let backend='auto' use the kernels"


def machine() -> dict[str, Any]:
    """What a timing depends on."""
    hardware = host() if supported() else None
    return {
        "recurra": __version__,
        "llvmlite": version("llvmlite"),
        "numpy": version("numpy"),
        "cpu": system.processor().name,
        "isa": hardware and hardware.isa.name,
        "vector_bytes": hardware and hardware.isa.vector_bytes,
        "l2_bytes": hardware and hardware.l2_bytes,
        "threads": get_num_threads(),
        "peers": installed_peers(),
    }
