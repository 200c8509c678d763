"""Points ONNX Runtime to a model's external data, as the rewritten model has no folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recurra.base.threads import fork_safe_lock
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.schema import EntryField, TensorField
from recurra.loading.onnx.wire import Message, field

_FOLDER = "session.model_external_initializers_file_folder_path"
_lock = fork_safe_lock()  # two threads may share their options


@contextmanager
def located(model: OnnxModel, options: Any, borrowed: bool) -> Iterator[dict[Message, bytes]]:
    """Names the data's folder in the options for a while, and gives the changes that this needs."""
    with _lock:
        if not model.path or _named_folder(options):
            yield {}
            return
        folder, changes = _relocated(model, model.path)
        options.add_session_config_entry(_FOLDER, str(folder))
        try:
            yield changes
        finally:
            if borrowed:  # it would mislead the next session; an entry cannot be removed
                options.add_session_config_entry(_FOLDER, "")


def _named_folder(options: Any) -> str:
    try:
        return str(options.get_session_config_entry(_FOLDER))
    except RuntimeError:
        return ""


def _relocated(model: OnnxModel, path: Path) -> tuple[Path, dict[Message, bytes]]:
    """Finds the data when model and data are both symbolic links, as in model caches."""
    real, changes = path.resolve().parent, {}
    for tensor in model.graph.initializers.values() if path.is_symlink() else ():
        for entry in tensor.messages(TensorField.EXTERNAL_DATA):
            if entry.text(EntryField.KEY) == "location":
                target = (path.parent / entry.text(EntryField.VALUE)).resolve()
                if not target.is_relative_to(real):
                    return path.parent, {}
                location = field(EntryField.VALUE, str(target.relative_to(real)))
                changes[entry] = field(
                    TensorField.EXTERNAL_DATA, field(EntryField.KEY, "location") + location
                )
    return real if changes else path.parent, changes
