"""What the recorder needs to know about each of PyTorch's operators, read once from its schema."""

import functools
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey

from recurra.torch.scanning.rules import rule_for

# These alias their argument, though their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_RESHAPING_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "detach_", "as_strided_"}
_BLANK = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_BLANK |= {"zeros", "zeros_like", "new_zeros"}
_NUMBER_TYPES = {"Tensor", "number", "float", "Optional[number]", "Optional[float]"}
_STRUCTURAL = {"ord", "p", "correction", "dropout_p", "momentum"}  # numbers that choose a formula


class Operator(NamedTuple):
    run: Any
    name: str  # with its overload
    base: str  # without that
    is_composite: bool  # PyTorch defines it by others. Only inference mode shows it to us
    is_view: bool
    is_random: bool
    is_blank: bool  # its result is empty or zero, to be filled later
    is_plain: bool  # it is none of the above, and only computes one new tensor
    written: tuple[int | str, ...]  # the positions and the names of the arguments that it changes
    numbers: frozenset[int | str]  # those in which a Python number is an operand


_known: dict[int, Operator] = {}


def described(overload: Any) -> Operator:
    return _known.get(id(overload)) or _known.setdefault(id(overload), _describe(overload))


def _describe(overload: Any) -> Operator:
    schema, name = overload._schema, str(overload).removeprefix("aten.")
    base = name.rpartition(".")[0]
    places = [(a.name if a.kwarg_only else k, a) for k, a in enumerate(schema.arguments)]
    written = tuple(place for place, a in places if a.alias_info and a.alias_info.is_write)
    is_view = overload.is_view or base in _UNDECLARED_VIEWS or base in _RESHAPING_IN_PLACE
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    composite = torch._C._dispatch_has_kernel(overload.name()) and (
        has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)
    )
    # Attention is tagged for its dropout, which its CPU kernel does not have.
    is_random = torch.Tag.nondeterministic_seeded in overload.tags and "attention" not in base
    numbers = (k for k, a in places if str(a.type) in _NUMBER_TYPES and a.name not in _STRUCTURAL)
    own = frozenset(numbers if rule_for(name) else ())
    kinds = composite, is_view, is_random, base in _BLANK
    has_one_result = [str(result.type) for result in schema.returns] == ["Tensor"]
    is_plain = has_one_result and not (any(kinds) or written or base == "clone")
    return Operator(overload._op, name, base, *kinds, is_plain, written, own)
