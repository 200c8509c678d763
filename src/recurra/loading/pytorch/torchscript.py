"""Searches the text of a TorchScript program for what its tensors do not tell.

`torch.jit.load` is not used, as it runs each module's `__setstate__`.
"""

import functools
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from recurra.base.caching import cached_property
from recurra.base.limits import MAX_LAYERS
from recurra.loading import zips
from recurra.loading.named import NamedArrays
from recurra.loading.pytorch import search, tensors

MAX_CODE_BYTES = 1 << 24

_CLASS = re.compile(r"^class (\w+)\(", re.MULTILINE)
_CONSTANT = re.compile(r'^  (batch_first|mode|nonlinearity) : Final\[\w+\] = "?(\w+)', re.MULTILINE)
_OPERATOR = r"(?m)^(?>.*?torch\.(?P<mode>lstm|gru|rnn_tanh|rnn_relu){}\()"  # the first of its line
# A call on packed data has no `batch_first`.
_LAYER_CALL = re.compile(
    _OPERATOR.format("") + r".*?, (?P<weights>\w+|\[[^][]*\]), "
    r"(?P<bias>True|False), (?P<layers>\d{1,4}), [\d.e+-]+, (?:True|False), "
    r"(?P<bidirectional>True|False)(?:, (?P<batch_first>True|False))?\)"
)
_CELL_CALL = re.compile(
    _OPERATOR.format("_cell") + r".*?(?P<weights>(?:, CONSTANTS\.c\d+){2,4})(?:, None){0,2}\)"
)
_TRACED_ACTIVATION = re.compile(r"torch\.(tanh|relu)\(")
_CONSTANT_LIST = re.compile(r"\b(?P<name>\w+) = \[(?P<weights>CONSTANTS\.c[\w., ]+)\]")
_STEMS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Program:
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        self._archive, self._folder = archive, f"{root}code/"
        self.options_of = functools.cache(self._options_of)

    @cached_property
    def _classes(self) -> dict[str, str]:
        """The text of each class, by its full name."""
        files = [
            member
            for member in self._archive.infolist()
            if member.filename.startswith(self._folder) and member.filename.endswith(".py")
        ]
        if (size := sum(member.file_size for member in files)) > MAX_CODE_BYTES:
            raise ValueError(f"its code has {size:,} bytes; the limit is {MAX_CODE_BYTES:,}")
        classes: dict[str, str] = {}
        for name in (member.filename for member in files):
            module = name.removeprefix(self._folder).removesuffix("py").replace("/", ".")
            _, *parts = _CLASS.split(zips.read(self._archive, name).decode(errors="replace"))
            classes |= {
                module + one: text for one, text in zip(parts[::2], parts[1::2], strict=True)
            }
        return classes

    def _options_of(self, name: str) -> dict[str, Any]:
        """A recurrent module's attributes. Scripting keeps them, and tracing only their effect."""
        text = self._classes.get(name, "")
        if constants := dict(_CONSTANT.findall(text)):
            return constants | {"batch_first": constants.get("batch_first") == "True"}
        if call := _LAYER_CALL.search(text):
            return _attributes(call)
        if re.fullmatch(r"__torch__\.torch\.nn\.modules\.rnn\..*RNNCell", name):
            return {"nonlinearity": (found := _TRACED_ACTIVATION.search(text)) and found[1]}
        return {}

    def with_frozen_layers(self, arrays: NamedArrays, constants: Any) -> NamedArrays:
        """Adds the layers whose weights `torch.jit.freeze` has made nameless constants."""
        if not (constants and isinstance(constants, tuple)):
            return arrays
        known = {f"c{k}": one for k, one in enumerate(constants) if tensors.is_tensor(one)}
        layers: dict[str, tuple[re.Match[str], str]] = {}
        for call, label, listed in self._calls_on_constants():
            layers.setdefault(listed, (call, label))  # a layer may be called more than once
        if len(layers) > MAX_LAYERS:
            raise ValueError(f"it has over {MAX_LAYERS:,} frozen recurrent layers")
        for position, (listed, (call, label)) in enumerate(layers.items()):
            keys = re.findall(r"CONSTANTS\.(\w+)", listed)
            if not keys or not all(key in known for key in keys):
                continue
            prefix = f"{label}_{position}." if f"{label}." in arrays.options else f"{label}."
            arrays.options[prefix] = search.spec_options(_attributes(call))
            for name, key in zip(_weight_names(call, len(keys)), keys, strict=False):
                arrays.readers[prefix + name] = functools.partial(
                    tensors.array_of, prefix + name, known[key]
                )
        if not arrays:
            raise ValueError(
                "it is a frozen TorchScript program with no recurrent operator, and freezing has "
                "removed its weights' names: save the model without torch.jit.freeze"
            )
        return arrays

    def _calls_on_constants(self) -> Iterator[tuple[re.Match[str], str, str]]:
        """Each with a name for its layer, and the text that lists its weights."""
        for text in self._classes.values():
            lists: dict[str, str] = {}
            for line in text.splitlines():
                if assigned := _CONSTANT_LIST.match(line.lstrip()):
                    lists[assigned["name"]] = assigned["weights"]
                elif call := _LAYER_CALL.search(line):  # a short list is written in place
                    named = re.fullmatch(r"self_(\w+)__flat_weights\d*", weights := call["weights"])
                    yield call, named[1] if named else call["mode"], lists.get(weights, weights)
                elif call := _CELL_CALL.search(line):
                    yield call, f"{call['mode']}_cell", call["weights"]


def _attributes(call: re.Match[str]) -> dict[str, Any]:
    batch_first = call.groupdict().get("batch_first") == "True"
    return {"mode": call["mode"].upper(), "batch_first": batch_first}


def _weight_names(call: re.Match[str], count: int) -> Sequence[str]:
    """In the order in which PyTorch's operators take the weights."""
    if call.re is _CELL_CALL:
        return _STEMS
    endings = ("", "_reverse") if call["bidirectional"] == "True" else ("",)
    passes = list(itertools.product(range(min(int(call["layers"]), MAX_LAYERS + 1)), endings))
    stems = _STEMS if call["bias"] == "True" else _STEMS[:2]
    projection = ("weight_hr",) if count > len(passes) * len(stems) else ()
    return [f"{stem}_l{k}{ending}" for k, ending in passes for stem in (*stems, *projection)]
