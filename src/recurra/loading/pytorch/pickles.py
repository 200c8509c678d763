"""Reads a pickle as plain data. What it would import or call is written down, and no more.

`pickletools` parses the opcodes. Python's own unpickler is not used even with a restricted
`find_class`, as a few bytes can make it allocate gigabytes, or hash a tuple for ever.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from recurra.loading.errors import Refusal

MAX_OPCODES = 1 << 23  # a tensor takes about 30, and a number in a list one

_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.stack_after and not opcode.stack_before
) - {"GET", "BINGET", "LONG_BINGET", "GLOBAL"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# How many values an opcode takes off the stack. The others take all since the last mark.
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1}
_OPERANDS |= {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "STACK_GLOBAL": 2}


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """Stands for a class or a function that the pickle names, or for the result of calling one."""

    name: str  # with its module
    arguments: tuple[Any, ...] = ()
    state: Any = None  # for `__setstate__`: as a rule, the object's attributes
    items: dict[str, Any] = field(default_factory=dict)  # if it is a kind of dict or list


def read(file: Any, persistent: Callable[[Any], Any] = lambda _: None) -> Any:
    """The next pickle in a file. Sets become lists, and the keys of dicts strings.

    `persistent` gives the value for an id. A malformed pickle may raise any exception.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    argument: Any
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count > MAX_OPCODES:
            raise Refusal(f"its pickle has over {MAX_OPCODES:,} opcodes, which is the limit")
        if (name := opcode.name) in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name == "GLOBAL":
            stack.append(Call(argument.replace(" ", ".")))
        elif name == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "DUP":
            stack.append(stack[-1])
        elif name not in ("PROTO", "FRAME", "STOP"):
            start = len(stack) - _OPERANDS[name] if name in _OPERANDS else marks.pop()
            operands = stack[start:]
            del stack[start:]
            _apply(name, argument, operands, stack)
    return stack.pop()


def _apply(opcode: str, argument: Any, operands: list[Any], stack: list[Any]) -> None:
    match opcode, operands:
        case (("TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3"), _):
            stack.append(tuple(operands))
        case (("LIST" | "FROZENSET"), _):
            stack.append(operands)
        case "DICT", _:
            stack.append(entries(operands[::2], operands[1::2]))
        case (("SETITEM" | "SETITEMS"), _):
            target = stack[-1].items if isinstance(stack[-1], Call) else stack[-1]
            target.update(entries(operands[::2], operands[1::2]))
        case (("APPEND" | "APPENDS"), _) if isinstance(stack[-1], Call):
            items = stack[-1].items
            items.update({str(k): item for k, item in enumerate(operands, len(items))})
        case (("APPEND" | "APPENDS" | "ADDITEMS"), _):
            stack[-1].extend(operands)
        case "STACK_GLOBAL", [str(module), str(name)]:
            stack.append(Call(f"{module[:200]}.{name[:200]}"))
        case (("REDUCE" | "NEWOBJ" | "NEWOBJ_EX"), [Call(name), tuple(arguments), *_]):
            stack.append(Call(name, arguments))
        case "OBJ", [Call(name), *values]:
            stack.append(Call(name, tuple(values)))
        case "INST", _:
            stack.append(Call(argument.replace(" ", "."), tuple(operands)))
        case _ if opcode not in ("POP", "POP_MARK"):
            raise ValueError(f"its pickle has a misplaced {opcode}")


def entries(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    """A dict, less the entries whose keys are no names. Those are never hashed."""
    return {
        str(key): value
        for key, value in zip(keys, values, strict=True)
        if isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)
    }
