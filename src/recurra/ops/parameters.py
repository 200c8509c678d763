"""An operator's typed parameters."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import numpy as np

Settings = Mapping[str, Any]

_ACCEPTED: dict[type, Any] = {
    bool: numbers.Integral | np.bool_,
    int: numbers.Integral,
    float: numbers.Real,
    str: str | bytes,
}


@dataclass(frozen=True)
class Parameter:
    """An attribute. `type` is bool, int, float, str, or a tuple such as `tuple[float, ...]`.

    One whose default is None may be left unset. `choices`, if there are any, are all it may be.
    """

    name: str
    type: Any
    default: Any = None
    choices: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if _element(self) not in _ACCEPTED:
            raise TypeError(
                f"the type of {self.name} must be bool, int, float, str or a tuple of one; "
                f"got {self.type!r}"
            )
        object.__setattr__(self, "default", checked_setting(self, self.default))


def checked_setting(parameter: Parameter, value: Any) -> Any:
    """The value as its type. Bytes stand for text, and lists for tuples, as in model files."""
    if value is None and parameter.default is None:
        return None
    if _element(parameter) is parameter.type:
        return _scalar(parameter, value, value)
    if not isinstance(value, list | tuple | np.ndarray):
        raise _mistyped(parameter, value)
    return tuple(_scalar(parameter, one, value) for one in value)


def _element(parameter: Parameter) -> Any:
    return get_args(parameter.type)[0] if get_origin(parameter.type) is tuple else parameter.type


def _scalar(parameter: Parameter, value: Any, whole: Any) -> Any:
    kind = _element(parameter)
    is_flag = kind is bool or parameter.choices == (0, 1)
    if not isinstance(value, _ACCEPTED[kind]) or (isinstance(value, bool) and not is_flag):
        raise _mistyped(parameter, whole)
    if kind is bool and value not in (0, 1):
        raise _mistyped(parameter, whole)
    value = value.decode(errors="replace") if isinstance(value, bytes) else kind(value)
    if parameter.choices and value not in parameter.choices:
        choices = ", ".join(map(repr, parameter.choices))
        raise ValueError(f"{parameter.name} must be one of {choices}; got {value!r}")
    return value


def _mistyped(parameter: Parameter, value: Any) -> TypeError:
    kind = _element(parameter).__name__
    expected = f"of type {kind}" if _element(parameter) is parameter.type else f"a list of {kind}"
    return TypeError(f"{parameter.name} must be {expected}, got {value!r}")
