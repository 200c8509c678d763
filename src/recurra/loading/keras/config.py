"""Reads a Keras model's configuration: its recurrent layers, their options and their inputs.

A cell is found here with the path that Keras 3 gives its weights. `files.py` fills those in.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.loading.errors import Refusal
from recurra.loading.keras.cells import GATES, OLD_HARD_SIGMOID
from recurra.loading.keras.layers import Layer, Model, StoredCell

MAX_DEPTH = 16

_MODELS = {"Sequential": "sequential", "Functional": "functional", "Model": "functional"}
_FOLDERS = {  # Keras 3 keeps a layer's weights under its class's name, in snake case
    "LSTM": "lstm",
    "GRU": "gru",
    "SimpleRNN": "simple_rnn",
    "RNN": "rnn",
    "CuDNNLSTM": "cu_dnnlstm",
    "CuDNNGRU": "cu_dnngru",
    "Bidirectional": "bidirectional",
    "TimeDistributed": "time_distributed",
}
_TRANSPARENT = frozenset(  # in inference
    {"InputLayer", "Identity", "ActivityRegularization", "GaussianNoise"}
    | {"Dropout", "SpatialDropout1D", "GaussianDropout", "AlphaDropout"}
)
_MASKED = "skips masked steps, and a net does not see the mask: pass `lengths`, with padding last"
_STARTED = "starts from a state that the model computes, and a net from zeros: pass `state`"
_REVERSED = (
    "returns its steps last to first (go_backwards); the net gives them in the input's order"
)


class Place(NamedTuple):
    """Where a cell's weights lie, and the list that they are to be put in."""

    path: str  # in a file of Keras 3's layout
    top: str  # the layer of the outermost model that it is a part of
    frozen: bool  # an .h5 file lists trainable weights first
    weights: list[Any]


class _Output(NamedTuple):
    """What a layer hands on."""

    sequence_of: Layer | None = None  # a recurrent layer, if this is just what its net gives
    masked: bool = False
    is_input: bool = False


class _Scope(NamedTuple):
    names: tuple[str, ...] = ()
    path: str = ""
    frozen: bool = False

    def within(self, path: str, config: Mapping[str, Any]) -> "_Scope":
        frozen = self.frozen or config.get("trainable") is False
        return self._replace(path=f"{self.path}{path}/", frozen=frozen)


@dataclass
class Reader:
    is_keras_2: bool
    model: Model = field(default_factory=Model)
    places: list[Place] = field(default_factory=list)

    def read(self, entry: Mapping[str, Any]) -> None:
        """Takes a whole model. One of the user's own class lists no layers."""
        if _layers_of(entry):
            self._model(entry, _Scope(), _Output(is_input=True))

    def _model(self, entry: Mapping[str, Any], scope: _Scope, given: _Output) -> _Output:
        if len(scope.names) > MAX_DEPTH:
            raise Refusal(f"its models are nested over {MAX_DEPTH} deep")
        is_chain, last = entry["class_name"] == "Sequential", given
        outputs: dict[str, _Output] = {}
        counts: Counter[str] = Counter()
        for layer in _layers_of(entry):
            kind, config = layer["class_name"], layer["config"]
            name = str(layer.get("name") or config.get("name", kind))
            folder = _FOLDERS.get(kind) or _MODELS.get(kind, "")
            number = f"_{counts[folder]}" if counts[folder] else ""
            counts[folder] += 1
            inner = scope.within(f"layers/{folder}{number}", config)
            inner = inner._replace(names=(*scope.names, name))
            states: list[_Output] = []
            if is_chain or kind == "InputLayer":
                source = last if is_chain else given._replace(sequence_of=None)
            else:
                source, states = _inputs(layer["inbound_nodes"], outputs)
            last = outputs[name] = self._layer(layer, inner, source, states)
        return last if is_chain else _Output(masked=last.masked)

    def _layer(
        self, entry: Mapping[str, Any], scope: _Scope, source: _Output, states: list[_Output]
    ) -> _Output:
        kind, config = entry["class_name"], entry["config"]
        if kind in _MODELS:
            return self._model(entry, scope, source)
        if kind in _TRANSPARENT:
            return source
        if kind == "TimeDistributed":
            inner = config["layer"]
            self._layer(inner, scope.within("layer", inner["config"]), _Output(), [])
        elif kind in _FOLDERS:
            return self._recurrent(entry, scope, source, states)
        else:
            self.model.others.append(".".join(scope.names))
        return _Output(masked=source.masked or kind == "Masking" or bool(config.get("mask_zero")))

    def _recurrent(
        self, entry: Mapping[str, Any], scope: _Scope, source: _Output, states: list[_Output]
    ) -> _Output:
        name, outer = ".".join(scope.names), entry["config"]
        below = None if states else source.sequence_of
        is_plain = True  # whether its output is its net's
        if entry["class_name"] == "Bidirectional":
            config = outer["layer"]["config"]
            halves = {"forward": outer["layer"], "backward": outer.get("backward_layer")}
            cells = [
                list(self._cells(half or outer["layer"], scope.within(f"{side}_layer", {})))
                for side, half in halves.items()
            ]
            layers = [Layer(name, cells, {"direction": "bidirectional"})]
            if (merge := outer.get("merge_mode", "concat")) in ("concat", "sum"):
                layers[0].options["merge"] = merge
            else:
                is_plain = False
                layers[0].warnings.append(
                    f"has merge_mode={merge!r}; the net gives the directions side by side"
                )
            if config.get("go_backwards"):
                layers[0].refusal = "its first direction has go_backwards=True"
        else:
            config, stacked = outer, list(self._cells(entry, scope))
            layers = [
                Layer(f"{name}.{k}" if k else name, [[cell]]) for k, cell in enumerate(stacked)
            ]
            if config.get("go_backwards"):
                is_plain, below = False, None
                for layer in layers:
                    layer.options["direction"] = "reverse"
                    layer.warnings += [_REVERSED] if config.get("return_sequences") else []
        for layer in layers:
            layer.below, below = below, layer
            layer.options |= {"layout": "time_major"} if config.get("time_major") else {}
            layer.warnings += [_MASKED] if source.masked else []
            layer.warnings += [] if all(state.is_input for state in states) else [_STARTED]
            for cell in (cell for direction in layer.cells for cell in direction):
                if cell.kind not in GATES:
                    layer.refusal = f"its {cell.kind!r} is none of {', '.join(GATES)}"
        self.model.layers += layers
        if not config.get("return_sequences"):
            layers[-1].left_out.append("the choice of the last step, which is the net's final h")
            return _Output()
        return _Output(layers[-1] if is_plain else None, source.masked)

    def _cells(self, entry: Mapping[str, Any], scope: _Scope) -> Iterator[StoredCell]:
        """Those of one direction of a layer."""
        scope = scope.within("cell", entry["config"])
        cell = entry["config"]["cell"] if entry["class_name"] == "RNN" else entry
        if cell["class_name"] != "StackedRNNCells":
            yield self._cell(cell, scope)
            return
        counts: Counter[str] = Counter()
        for one in cell["config"]["cells"]:
            folder = _FOLDERS.get(one["class_name"].removesuffix("Cell"), "") + "_cell"
            number = f"_{counts[folder]}" if counts[folder] else ""
            counts[folder] += 1
            yield self._cell(one, scope.within(f"cells/{folder}{number}", one["config"]))

    def _cell(self, entry: Mapping[str, Any], scope: _Scope) -> StoredCell:
        config = dict(entry["config"])
        for key in ("activation", "recurrent_activation"):
            if self.is_keras_2 and config.get(key) == "hard_sigmoid":
                config[key] = OLD_HARD_SIGMOID
        self.places.append(place := Place(f"{scope.path}vars", scope.names[0], scope.frozen, []))
        kind = entry["class_name"]
        plain = kind.removesuffix("Cell").removeprefix("CuDNN")
        return StoredCell(place.weights, plain if plain in GATES else kind, config)


def _layers_of(entry: Mapping[str, Any]) -> list[Any]:
    """Before Keras 2.2.3, a Sequential's configuration was the list itself."""
    config = entry.get("config", {})
    layers = config if isinstance(config, list) else config.get("layers")
    return layers if isinstance(layers, list) and entry.get("class_name") in _MODELS else []


def _inputs(calls: list[Any], outputs: Mapping[str, _Output]) -> tuple[_Output, list[_Output]]:
    """A layer's first input, and the others but for a mask. Of a shared layer, its first call's."""
    if not calls:
        return _Output(), []
    call = calls[0]
    if isinstance(call, dict):  # Keras 3
        keywords = dict(call.get("kwargs", {}))
    else:
        keywords = dict(call[0][3]) if isinstance(call[0], list) and len(call[0]) > 3 else {}
    has_mask = any(_tensors(keywords.pop("mask", None)))
    if isinstance(call, dict):
        found = list(_tensors([call["args"], keywords]))
    else:
        found = list(_tensors([call, keywords]))
    given = [outputs.get(name, _Output()) for name, _, _ in found] or [_Output()]
    # The other outputs of a recurrent layer are its states.
    is_sequence = len(calls) == 1 and bool(found) and found[0][2] == 0
    source = given[0] if is_sequence else given[0]._replace(sequence_of=None)
    return source._replace(masked=source.masked or has_mask), given[1:]


def _tensors(value: Any) -> Iterator[tuple[str, int, int]]:
    """The tensors named within a value, each by its layer, that layer's call, and the output."""
    match value:
        case [str(name), int(call), int(output), *_]:
            yield name, call, output
        case list() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _tensors(item)
