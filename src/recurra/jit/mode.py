"""The floating-point mode that generated code runs in, on each architecture."""

from collections.abc import Iterator
from contextlib import contextmanager

from recurra.jit.ir import I32, I64, VOID, IrValue, const, elementwise, intrinsic, select, stack
from recurra.jit.target import Target

_ARM_FLUSH = 1 << 24
_NO_TAIL_PREDICATION = 4 << 16  # with less, Helium leaves out the last lanes of its vectors
# The type, the name and our value of the register that `llvm.<name>` gets and sets.
_REGISTERS = {
    "aarch64": (I64, "aarch64.{}.fpcr", _ARM_FLUSH),
    "armv7": (I32, "arm.{}.fpscr", _ARM_FLUSH),
    "thumbv7em": (I32, "arm.{}.fpscr", _ARM_FLUSH),
    "thumbv8.1m.main": (I32, "arm.{}.fpscr", _ARM_FLUSH | _NO_TAIL_PREDICATION),
    "riscv64": (I32, "{}.rounding", 1),  # it has no traps, and no way to flush
}


@contextmanager
def flushing_subnormals(target: Target) -> Iterator[None]:
    """Rounds to nearest, traps nothing and flushes subnormals; then puts the mode back."""
    if target.architecture == "x86_64":
        saved, ours = stack(I32, 1), stack(I32, 1)
        intrinsic(VOID, "x86.sse.stmxcsr", saved)
        ours.store(0x9FC0)
        intrinsic(VOID, "x86.sse.ldmxcsr", ours)
        yield
        intrinsic(VOID, "x86.sse.ldmxcsr", saved)
    elif target.architecture == "wasm32":  # it has only one mode: see `without_tiny`
        yield
    else:
        type, name, value = _REGISTERS[target.architecture]
        mode = intrinsic(type, name.format("get"))
        intrinsic(VOID, name.format("set"), const(type, value))
        yield
        intrinsic(VOID, name.format("set"), mode)


def without_tiny(state: IrValue) -> IrValue:
    """Zero in place of numbers whose squares are subnormal, for targets that cannot flush those.

    A decaying state would otherwise end among the subnormals, and slow every later step.
    """
    least = 2.0**-63 if state.type.bits == 32 else 2.0**-511
    return select(elementwise("fabs", state) < least, 0.0, state)
