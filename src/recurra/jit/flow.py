"""Modules, functions, variables and control flow, so that a generator reads like its output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from recurra.jit import ir
from recurra.jit.ir import I64, PTR, VOID, IrValue, Pointer, Type, coerce, statement


class Module:
    """Its text refers to the attributes `#0`, which the compiler adds for its target.

    `aligned` promises that every address is a multiple of its element's size. Some processors
    load a float in one instruction only then.
    """

    def __init__(self, aligned: bool = False) -> None:
        self._aligned = aligned
        self._declarations: dict[str, None] = {}
        self._functions: dict[tuple[str, str, str], str] = {}  # their names, by their text

    def define(
        self, types: Sequence[Type], emit: Callable[..., IrValue | None], export: str = ""
    ) -> IrValue:
        """A function of the given arguments; `emit` gets them and writes its body.

        Internal functions that come out the same are one function, and are compiled once.
        """
        args = [IrValue(type, f"%a{k}") for k, type in enumerate(types)]
        token = ir.body.set(body := ir.Body(self._declarations, self._aligned))
        try:
            result = emit(*args)
            statement("ret void" if result is None else f"ret {result}")
        finally:
            ir.body.reset(token)
        lines = "\n".join(body.allocas + body.lines)
        head = f"define {'' if export else 'internal '}{VOID if result is None else result.type}"
        visible = f' "wasm-export-name"="{export}"' if export else ""  # other targets ignore it
        rest = f"({', '.join(map(str, args))}) #0{visible} {{\n{lines}\n}}"
        name = self._functions.setdefault(
            (head, export, rest), export or f"f{len(self._functions)}"
        )
        return IrValue(PTR, f"@{name}")

    def data(self, content: bytes, alignment: int) -> Pointer:
        """Read-only bytes in the object file."""
        name = f"@data{len(self._declarations)}"
        escaped = "\\" + content.hex("\\") if content else ""
        text = f'[{len(content)} x i8] c"{escaped}", align {alignment}'
        self._declarations[f"{name} = internal constant {text}"] = None
        return Pointer(IrValue(PTR, name))

    def __str__(self) -> str:
        functions = (f"{head} @{name}{rest}" for (head, _, rest), name in self._functions.items())
        return "\n".join([*self._declarations, *functions])


def table(numbers: Sequence[int]) -> Pointer:
    """Constant integers to be indexed at run time."""
    name = "@table." + ".".join(map(str, numbers))
    items = ", ".join(f"i64 {n}" for n in numbers)
    text = f"{name} = private constant [{len(numbers)} x i64] [{items}]"
    ir.body.get().declarations[text] = None
    return Pointer(IrValue(PTR, name), I64)


class Variable:
    def __init__(self, initial: IrValue | int) -> None:
        value = coerce(I64, initial)
        self._slot = ir.stack(value.type, 1)
        self._slot.store(value)

    @property
    def value(self) -> IrValue:
        element = self._slot.element
        return ir.instruction(element, f"load {element}, {self._slot}, align 1")

    def set(self, value: IrValue | int) -> None:
        self._slot.store(value)

    def add(self, amount: IrValue | int) -> None:
        self.set(self.value + amount)


def _labels(count: int) -> list[str]:
    return [f"b{next(ir.body.get().numbers)}" for _ in range(count)]


def _branch(condition: IrValue, if_true: str, if_false: str, then: str) -> None:
    statement(f"br {condition}, label %{if_true}, label %{if_false}\n{then}:")


def _jump(target: str, then: str) -> None:
    statement(f"br label %{target}\n{then}:")


@contextmanager
def when(condition: IrValue) -> Iterator[None]:
    inside, after = _labels(2)
    _branch(condition, inside, after, inside)
    yield
    _jump(after, after)


def either(condition: IrValue) -> Iterator[bool]:
    """`for truth in either(condition)` writes its body twice, once for each outcome."""
    yes, no, after = _labels(3)
    _branch(condition, yes, no, yes)
    yield True
    _jump(after, no)
    yield False
    _jump(after, after)


def cases(value: IrValue, options: Sequence[int]) -> Iterator[int]:
    """Writes the loop's body for each of the `options`, one of which `value` must equal."""
    if len(options) == 1:
        yield options[0]
        return
    for truth in either(value.equals(options[0])):
        yield from options[:1] if truth else cases(value, options[1:])


@contextmanager
def while_(condition: Callable[[], IrValue]) -> Iterator[None]:
    head, inside, after = _labels(3)
    _jump(head, head)
    _branch(condition(), inside, after, inside)
    yield
    _jump(head, after)


@contextmanager
def loop(start: IrValue | int, stop: IrValue | int, step: int = 1) -> Iterator[IrValue]:
    """`for index in range(start, stop, step)`, with a positive step."""
    span = stop - start if isinstance(start, int) and isinstance(stop, int) else 0
    if 0 < span <= step:
        yield coerce(I64, start)
        return
    inside, after = _labels(2)
    counter = Variable(start)
    if span > 0:
        _jump(inside, inside)
    else:
        _branch(counter.value < stop, inside, after, inside)
    yield (index := counter.value)
    counter.set(following := index + step)
    _branch(following < stop, inside, after, after)
