"""Finds the tensors of an unpickled checkpoint, and names them as a state dict would."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from recurra.cells import RNN
from recurra.loading.named import NamedArrays
from recurra.loading.pytorch import pickles, tensors
from recurra.loading.pytorch.pickles import Call
from recurra.weights.state_dict import layer_prefixes

MAX_ENTRIES = 1 << 20
MAX_DEPTH = 16
_MAX_WORK = 1 << 27  # characters of names; a pickle can repeat a long key or list at no cost
_ITEM_WORK = 8  # what looking at an item counts for
_NUMPY_ARRAYS = ("multiarray._reconstruct", "numeric._frombuffer")
_STOCK_CLASS = re.compile(r"(__torch__\.)?torch\.nn\.|recurra\.torch\.[\w.]*Cell$")
_ONE_GATE = {"RNN_TANH": "tanh", "RNN_RELU": "relu", "tanh": "tanh", "relu": "relu"}

ClassOptions = Callable[[str], Mapping[str, Any]]  # the constants of a TorchScript class, by name


def arrays_in(root: Any, class_options: ClassOptions = lambda _: {}) -> NamedArrays:
    """Searches dicts, lists and modules; and other objects too, if those hold no layer."""
    found = _search(root, class_options, in_objects=False)
    return found if layer_prefixes(found) else _search(root, class_options, in_objects=True)


def spec_options(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What the attributes of one of torch.nn's recurrent modules tell, and its weights do not."""
    options: dict[str, Any] = {}
    if attributes.get("batch_first") is True:
        options["layout"] = "batch_major"
    for kind in attributes.get("mode"), attributes.get("nonlinearity"):
        if isinstance(kind, str) and kind in _ONE_GATE:
            options["cell"] = RNN(_ONE_GATE[kind])
    return options


def _search(root: Any, class_options: ClassOptions, in_objects: bool) -> NamedArrays:
    found, entered, work = NamedArrays(), set(), 0
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
    for name, value, holders in pending:  # it grows meanwhile
        if tensors.is_tensor(value):
            found.readers[name[:-1]] = functools.partial(tensors.array_of, name[:-1], value)
            continue
        if isinstance(value, Call) and value.name.endswith(_NUMPY_ARRAYS):
            found.unread.append(name[:-1])
            continue
        if len(holders) == MAX_DEPTH or id(value) in holders:
            continue
        children: Iterable[tuple[Any, Any]] = _items(value)
        if (members := _members(value)) is not None:
            work += _ITEM_WORK * len(value.state)
            if "parametrizations" in members or any(k.startswith("weight_ih") for k in members):
                attributes = {**class_options(value.name), **value.state}
                found.options[name] = spec_options(attributes)
                if "mode" not in attributes and not _STOCK_CLASS.match(value.name):
                    found.own_classes[name] = value.name[:200]
            children = members.items()
        elif in_objects and isinstance(value, Call) and id(value) not in entered:
            entered.add(id(value))
            children = [*children, *_items(value.state), *_items(value.arguments)]
        for key, item in children:
            work += _ITEM_WORK
            if item and isinstance(item, Call | dict | list | tuple):
                pending.append((longer := f"{name}{key}.", item, (*holders, id(value))))
                work += len(longer)
            if len(pending) > MAX_ENTRIES or work > _MAX_WORK:
                raise ValueError(
                    f"it has over {MAX_ENTRIES:,} tensors, dicts and lists, "
                    "or repeats some to the same effect"
                )
    return found


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Those of a dict or a list, or of an instance of a subclass."""
    match value:
        case dict():
            return value.items()
        case list() | tuple():
            return enumerate(value)
        case Call("collections.OrderedDict", [list(pairs)]):  # as Python 2 wrote it
            pairs = [pair for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2]
            return pickles.entries([key for key, _ in pairs], [item for _, item in pairs]).items()
        case Call():
            return value.items.items()
    return ()


def _members(value: Any) -> dict[str, Any] | None:
    """A module's parameters, buffers and children. None for what is no module."""
    if not (isinstance(value, Call) and isinstance(state := value.state, dict)):
        return None
    if _is_scripted(value):  # its lists only repeat the parameters
        return {
            key: item
            for key, item in state.items()
            if tensors.is_tensor(item) or _is_scripted(item)
        }
    if "_parameters" not in state or "_modules" not in state:
        return None
    parts = (state.get(part) for part in ("_parameters", "_buffers", "_modules"))
    return {str(key): item for part in parts for key, item in _items(part)}


def _is_scripted(value: Any) -> bool:
    return isinstance(value, Call) and value.name.startswith("__torch__.")
