"""Opens `.keras`, `.h5` and `.weights.h5` files, and gives each recurrent cell its weights."""

import contextlib
import io
import json
import mmap
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from recurra.base.checks import Array
from recurra.loading import zips
from recurra.loading.errors import Refusal, blaming
from recurra.loading.keras import hdf5
from recurra.loading.keras.cells import OLD_HARD_SIGMOID
from recurra.loading.keras.config import Reader
from recurra.loading.keras.layers import Layer, Model, StoredCell
from recurra.loading.named import NamedArrays

MAX_CONFIG_BYTES = 1 << 24

Cells = dict[str, list[Callable[[], Array]]]  # each cell's weights, by its path in the file

_VARIABLE = re.compile(r"((?:.*/)?cell(?:/cells/\w+)?/vars)/(\d{1,3})")
_EARLY_FOLDER = re.compile(r"_layer_checkpoint_dependencies/(\w+?)(?:_(\d{1,9}))?/")
_PLUMBING = re.compile(r"\b(layers|cells?)/|/?cell/vars$|/vars$")
_LEGACY_VARIABLE = re.compile(r"(.*/|)(kernel|recurrent_kernel|bias)(?:_\d+)?(?::\d+)?")
_UNCONFIGURED = (
    "has weights but no configuration in the file, so Keras's defaults are assumed: "
    "pass cell=, direction= or merge= if it had other activations, go_backwards or merge_mode"
)


@contextlib.contextmanager
def opened_zip(path: str) -> Iterator[Model]:
    with zips.opened(path) as archive:
        config, metadata = (
            zips.read(archive, name, MAX_CONFIG_BYTES) if name in archive.namelist() else b"{}"
            for name in ("config.json", "metadata.json")
        )
        weights = zips.read(archive, "model.weights.h5")
    with blaming("its metadata.json is damaged"):
        version = str(json.loads(metadata).get("keras_version", "3"))
    with hdf5.opened(io.BytesIO(weights), weights) as file:
        yield _by_path(_configured(config, version), _cells_by_path(file))


@contextlib.contextmanager
def opened(path: str) -> Iterator[Model | NamedArrays]:
    """An HDF5 file that is not Keras's may still hold arrays with PyTorch's names."""
    with (
        open(path, "rb") as raw,
        mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content,
        hdf5.opened(raw, content) as file,
    ):
        root = "model_weights" if file.names("model_weights", "layer_names") else ""
        if tops := file.names(root, "layer_names"):
            yield _legacy(file, root, tops)
        elif cells := _cells_by_path(file):
            yield _by_path(Reader(is_keras_2=False), cells)
        else:
            yield NamedArrays({name.replace("/", "."): one for name, one in file.datasets.items()})


def _configured(config: str | bytes, version: str) -> Reader:
    if len(config) > MAX_CONFIG_BYTES:
        raise Refusal(f"its configuration has over {MAX_CONFIG_BYTES:,} bytes")
    reader = Reader(is_keras_2=version.startswith("2."))
    with blaming("its configuration is not that of a Keras 2 or 3 model"):
        reader.read(json.loads(config))
    return reader


def _cells_by_path(file: hdf5.Hdf5File) -> Cells:
    found = [match for name in file.datasets if (match := _VARIABLE.fullmatch(name))]
    cells: Cells = {}
    for match in sorted(found, key=lambda match: int(match[2])):
        cells.setdefault(_EARLY_FOLDER.sub(_folder, match[1]), []).append(file.datasets[match[0]])
    return cells


def _folder(early: re.Match[str]) -> str:
    """Keras 2.13 kept the layers under another name, and counted each with weights twice."""
    return f"layers/{early[1]}_{int(early[2]) // 2}/" if early[2] else f"layers/{early[1]}/"


def _by_path(reader: Reader, cells: Cells) -> Model:
    """Keras 3's layout, which the last versions of Keras 2 have too."""
    if reader.places and not any(place.path in cells for place in reader.places) and cells:
        reader = Reader(reader.is_keras_2)  # a subclass may keep its layers elsewhere
    for place in reader.places:
        place.weights.extend(cells.pop(place.path, ()))
    names = {_PLUMBING.sub("", path).replace("/", "."): one for path, one in cells.items()}
    reader.model.layers += _unconfigured(names, {})
    return reader.model


def _legacy(file: hdf5.Hdf5File, root: str, tops: Sequence[str]) -> Model:
    """Keras 2's layout: a group for each layer of the outermost model, which lists its weights."""
    version = file.text(root, "keras_version") or file.text("", "keras_version") or "2."
    if version.startswith(("0.", "1.")):
        raise ValueError("it is from Keras 1: load it in Keras 2, and save it again")
    reader = _configured(file.text("", "model_config") or "{}", version)
    # Until 2.3, Keras's own gates were hard by default, and TensorFlow's were not.
    is_old = re.fullmatch(r"2\.[012]\.\d+", version)
    defaults = {"recurrent_activation": OLD_HARD_SIGMOID} if is_old else {}
    places: dict[str, list[list[Callable[[], Array]]]] = {}
    for place in sorted(reader.places, key=lambda place: place.frozen):
        places.setdefault(place.top, []).append(place.weights)
    for top in dict.fromkeys(tops):
        cells = _legacy_cells(file, f"{root}/{top}".lstrip("/"))
        if len(wanted := places.get(top, [])) == len(cells):
            for weights, (_, stored) in zip(wanted, cells, strict=True):
                weights.extend(stored)
        else:
            names = {_legacy_name(top, path, len(cells)): weights for path, weights in cells}
            reader.model.layers += _unconfigured(names, defaults)
    return reader.model


def _legacy_cells(file: hdf5.Hdf5File, group: str) -> list[tuple[str, list[Callable[[], Array]]]]:
    """A cell is a kernel, then a recurrent kernel, and perhaps a bias."""
    names = file.names(group, "weight_names")
    if missing := [name for name in names if f"{group}/{name}" not in file.datasets]:
        raise ValueError(f"it lists the weight {missing[0][:200]!r}, and does not hold it")
    parsed = [_LEGACY_VARIABLE.fullmatch(name) for name in names]
    roles = [match and match[2] for match in parsed]
    cells = []
    for k, match in enumerate(parsed):
        if match and roles[k : k + 2] == ["kernel", "recurrent_kernel"]:
            own = names[k : k + (3 if roles[k + 2 : k + 3] == ["bias"] else 2)]
            cells.append((match[1], [file.datasets[f"{group}/{name}"] for name in own]))
    return cells


def _legacy_name(top: str, path: str, count: int) -> str:
    """The name that a cell would have in Keras 3's layout, as far as its path tells."""
    if count == 1:
        return top
    parts = [re.sub(r"^(for|back)ward_.*", r"\1ward_layer", part) for part in path.split("/")]
    path = re.sub(r"(ward_layer)\.\w*cell\w*$", r"\1", ".".join(filter(None, parts)))
    return path if path.startswith(f"{top}.") else f"{top}.{path}"


def _unconfigured(cells: Cells, defaults: Mapping[str, str]) -> Iterator[Layer]:
    """The layers of a file of weights alone, or those within a user's own class."""
    for name, weights in cells.items():
        stem, _, side = name.rpartition(".")
        if len(weights) < 2 or (side == "backward_layer" and f"{stem}.forward_layer" in cells):
            continue
        halves = [[StoredCell(weights, None, defaults)]]
        if side == "forward_layer" and (backward := cells.get(f"{stem}.backward_layer")):
            halves.append([StoredCell(backward, None, defaults)])
            yield Layer(stem, halves, {"direction": "bidirectional"}, warnings=[_UNCONFIGURED])
        else:
            yield Layer(name, halves, warnings=[_UNCONFIGURED])
