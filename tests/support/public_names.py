"""Lists all that Recurra promises to keep. After adding to it on purpose, run

python tests/support/public_names.py > tests/public_names.txt
"""

import importlib
import inspect

import typer.main

from recurra import ops, weights
from recurra.backends import dispatch, interface
from recurra.cells import activations
from recurra.cli import app
from recurra.graph.parameters import Parameter, Parameters
from recurra.net.seqdata import Packed
from recurra.onnx.backend import PreparedModel
from recurra.onnx.session import NodeReport
from recurra.stack import spec

MODULES = [
    "recurra",
    "recurra.cells",
    "recurra.math",
    "recurra.train",
    "recurra.weights",
    "recurra.ops",
    "recurra.precision",
    "recurra.export",
    "recurra.torch",
    "recurra.torch.recurrences",
    "recurra.onnx",
    "recurra.onnx.backend",
]
HANDED_OUT = {
    "a cell's p": Parameters,
    "each of spec.parameters": Parameter,
    "what to_packed gives": Packed,
    "what explain gives": interface.Explanation,
    "each of what a session's explain gives": NodeReport,
    "what the ONNX back end's prepare gives": PreparedModel,
}
MADE_BY_RECURRA = {"Stream", "Tape", "Value", "Node", "Prepared", "Comparison", "Result"}
HIDDEN = {("Value", "node")}
_PEERS = ("RNN", "LSTM", "GRU", "Cell", "Module", "InferenceSession")
_SPECIAL = {"__call__", "__getitem__", "__setitem__", "__iter__"}


def listing():
    sections = {name: _module(importlib.import_module(name)) for name in MODULES}
    sections["Handed out, but not to be imported"] = [
        line for title, kind in HANDED_OUT.items() for line in (title, *_members(kind))
    ]
    sections["Named choices"] = _choices()
    sections["Operators"] = [_operator(one) for one in ops.registered()]
    sections["The command"] = _commands()
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


def _module(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            is_made = name in MADE_BY_RECURRA or "__init__" not in _own(value)
            bases = [*filter(None, map(_promised_base, value.__mro__[1:]))]
            yield f"class {name}" + (f": {', '.join(bases)}" if bases else "")
            if not is_made:
                yield _call("    __init__", value.__init__, bound=True)
            yield from _members(value)
        elif inspect.isfunction(value):
            yield _call(name, value)
        else:
            yield name


def _promised_base(base):
    package = base.__module__.partition(".")[0]
    if base.__name__ in ("Cell", "ValueError", "RuntimeError", "tuple"):
        return base.__name__
    is_peer = package in ("torch", "onnxruntime") and base.__name__.endswith(_PEERS)
    return f"{package}'s {base.__name__}" if is_peer else None


def _own(kind):
    """What Recurra's classes among its bases define; an attribute's value is None."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("recurra"):
            found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return found


def _members(kind):
    fields = getattr(kind, "_fields", ())
    if fields:
        yield f"    ({', '.join(fields)})"
    for name, value in sorted(_own(kind).items()):
        is_refusal = getattr(value, "__name__", "") == "_no_number"
        if (name[0] == "_" and name not in _SPECIAL) or is_refusal:
            continue
        if name in fields or (kind.__name__, name) in HIDDEN:
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod):
            yield _call(f"    {name}", getattr(kind, name), bound=inspect.isfunction(value))
        else:
            yield f"    {name}" + (" (can be set)" if getattr(value, "fset", None) else "")


def _call(name, function, bound=False):
    """Without annotations, which are no promise."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "_traced"]
    return f"{name}{inspect.Signature(bare)}"


def _choices():
    choices = spec.CHOICES | {
        "weight_dtype": spec.WEIGHT_DTYPES,
        "activation": activations.NAMES,
        "backend": ("auto", *dispatch.BACKENDS),
        "algorithm": interface.ALGORITHMS,
        "system": weights.SYSTEMS,
    }
    return [f"{name}: {' '.join(sorted(values))}" for name, values in choices.items()]


def _operator(one):
    return f"{one.domain} {one.name} {one.version}: {' '.join(p.name for p in one.parameters)}"


def _commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"recurra {name}"
        for one in command.params:
            if one.param_type_name == "argument":
                yield f"    {one.name.upper()}" + ("" if one.required else " (optional)")
            else:
                flags = " ".join([*one.opts, *one.secondary_opts])
                yield f"    {flags}" + ("" if one.is_flag else " VALUE")


if __name__ == "__main__":
    print(listing(), end="")
