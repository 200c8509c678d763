"""The operators, by domain, name and version."""

from recurra.base.limits import checked_size
from recurra.ops.operator import Operator

ONNX_DOMAIN = "ai.onnx"

_operators: dict[tuple[str, str, int], Operator] = {}


def register(operator: Operator) -> None:
    """Adds an operator. One of the same domain, name and version must not be there already."""
    if not isinstance(operator, Operator):
        raise TypeError(f"operator must be a recurra.ops.Operator, got {type(operator).__name__}")
    key = _key(operator.domain, operator.name, operator.version)
    if key in _operators or _operators.setdefault(key, operator) is not operator:
        raise ValueError(f"{operator} is registered already")


def unregister(domain: str, name: str, version: int) -> Operator:
    """Removes exactly that version, and returns it. Its nodes go on working."""
    if (operator := _operators.pop(_key(domain, name, version), None)) is None:
        raise _absent(domain, name, version)
    return operator


def find(domain: str, name: str, version: int | None = None) -> Operator:
    """The definition in force at an opset `version`: the newest that is not newer."""
    limit = None if version is None else checked_size("version", version, least=0)
    fitting = [one for one in _versions(domain, name) if limit is None or one.version <= limit]
    if not fitting:
        raise _absent(domain, name, version)
    return fitting[-1]


def registered() -> list[Operator]:
    """Every operator, sorted by domain, name and version."""
    return [operator for _, operator in sorted(_operators.copy().items())]


def _key(domain: str, name: str, version: int) -> tuple[str, str, int]:
    return domain or ONNX_DOMAIN, name, version  # ONNX's files leave its own domain empty


def _versions(domain: str, name: str) -> list[Operator]:
    wanted = _key(domain, name, 0)
    return [one for one in registered() if _key(one.domain, one.name, 0) == wanted]


def _absent(domain: str, name: str, version: int | None) -> KeyError:
    if versions := [one.version for one in _versions(domain, name)]:
        return KeyError(f"{domain!r} has {name} at versions {versions}, not {version}")
    known = sorted({f"{one.domain} {one.name}" for one in registered()})
    return KeyError(f"{domain!r} has no operator {name!r}; there are {', '.join(known)}")
