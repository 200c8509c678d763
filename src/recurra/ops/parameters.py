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
    """`type` is bool, int, float, str, or a tuple of one, such as `tuple[float, ...]`.

    One whose default is None may be left unset. `choices`, if there are any, are all it may be.
    """

    name: str
    type: Any
    default: Any = None
    choices: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if self._element not in _ACCEPTED:
            raise TypeError(
                f"the type of {self.name} must be bool, int, float, str or a tuple of one; "
                f"got {self.type!r}"
            )
        object.__setattr__(self, "default", self.checked(self.default))

    def checked(self, value: Any) -> Any:
        """The value as this type. Bytes stand for text, and lists for tuples, as in model files."""
        if value is None and self.default is None:
            return None
        if self._element is self.type:
            return self._scalar(value, value)
        if not isinstance(value, list | tuple | np.ndarray):
            raise self._mistyped(value)
        return tuple(self._scalar(one, value) for one in value)

    @property
    def _element(self) -> Any:
        return get_args(self.type)[0] if get_origin(self.type) is tuple else self.type

    def _scalar(self, value: Any, whole: Any) -> Any:
        kind = self._element
        is_flag = kind is bool or self.choices == (0, 1)
        if not isinstance(value, _ACCEPTED[kind]) or (isinstance(value, bool) and not is_flag):
            raise self._mistyped(whole)
        if kind is bool and value not in (0, 1):
            raise self._mistyped(whole)
        value = value.decode(errors="replace") if isinstance(value, bytes) else kind(value)
        if self.choices and value not in self.choices:
            choices = ", ".join(map(repr, self.choices))
            raise ValueError(f"{self.name} must be one of {choices}; got {value!r}")
        return value

    def _mistyped(self, value: Any) -> TypeError:
        kind = self._element.__name__
        expected = f"of type {kind}" if self._element is self.type else f"a list of {kind}"
        return TypeError(f"{self.name} must be {expected}, got {value!r}")
