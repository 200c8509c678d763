"""LLVM: IR text to an object file, and an object file to callable code."""

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from recurra.jit.target import Target
from recurra.jit.worker import on_compiler_thread

_FOLDING_ROUNDS = 4  # each sees through one more level of records that point to records


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=target.relocation_model, codemodel="small"
    )


@on_compiler_thread
def compile_object(text: str, target: Target, fold: bool = False) -> bytes:
    """An object file. Generators write their loops as they should run, so few passes are needed.

    `fold` takes longer, and specialises general code for the constants that it is given.
    """
    machine, module = _optimised(text, target, fold)
    return bytes(machine.emit_object(module))


@on_compiler_thread
def compile_assembly(text: str, target: Target) -> str:
    """What `compile_object` gives, as assembly."""
    machine, module = _optimised(text, target, False)
    return str(machine.emit_assembly(module))


def _optimised(text: str, target: Target, fold: bool) -> tuple[Any, Any]:
    machine = _machine(target)
    attributes = f"attributes #0 = {{ {target.function_attributes} }}"
    module = llvm.parse_assembly(f"{text}\n{attributes}", llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    for _ in range(_FOLDING_ROUNDS if fold else 0):
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_sroa_pass()
    passes.run(module, builder)
    return machine, module


@on_compiler_thread
def load(data: bytes, target: Target, names: Sequence[str]) -> tuple[object, list[int]]:
    """The owner of the loaded code, and the addresses of the named functions."""
    # The garbage collector could free a context of our own before the engine, which would crash.
    empty = llvm.parse_assembly("", llvm.get_global_context())
    engine = llvm.create_mcjit_compiler(empty, _machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(data))
    engine.finalize_object()
    return engine, [engine.get_function_address(name) for name in names]
