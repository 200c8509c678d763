"""External data, which ONNX Runtime would look for beside the rewritten model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recurra.base.threads import fork_safe_lock
from recurra.loading.onnx.graphs import Model
from recurra.loading.onnx.schema import Entry, Tensor
from recurra.loading.onnx.wire import Message, field

_FOLDER = "session.model_external_initializers_file_folder_path"
_lock = fork_safe_lock()  # two threads may share their options


@contextmanager
def located(model: Model, options: Any, borrowed: bool) -> Iterator[dict[Message, bytes]]:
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


def _relocated(model: Model, path: Path) -> tuple[Path, dict[Message, bytes]]:
    """Model caches link to both model and data. The data may then lie beside the real model."""
    real, changes = path.resolve().parent, {}
    for tensor in model.graph.initializers.values() if path.is_symlink() else ():
        for entry in tensor.messages(Tensor.EXTERNAL_DATA):
            if entry.text(Entry.KEY) == "location":
                target = (path.parent / entry.text(Entry.VALUE)).resolve()
                if not target.is_relative_to(real):
                    return path.parent, {}
                location = field(Entry.VALUE, str(target.relative_to(real)))
                changes[entry] = field(
                    Tensor.EXTERNAL_DATA, field(Entry.KEY, "location") + location
                )
    return real if changes else path.parent, changes
