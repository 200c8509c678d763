"""The options that choose a net in a file (--prefix, --cell, --set), and its loading."""

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from recurra import cells
from recurra.base.limits import checked_choice
from recurra.loading import formats, select
from recurra.net.net import Net
from recurra.stack.spec import OPTIONS

_PANEL = "Reading the net"
_SHIPPED = {name.lower(): getattr(cells, name) for name in cells.__all__}
_OPTIONS = tuple(name for name in OPTIONS if name != "cell")

SHAPE_HELP = "The shape of an input, as in x=100,1,40, or a named size, as in batch=1."
Source = Annotated[
    Path,
    typer.Argument(
        metavar="NET", help="A saved net, or a PyTorch, Keras, ONNX or other model file."
    ),
]
Prefix = Annotated[
    str | None, typer.Option(help="Which layer, if there are several.", rich_help_panel=_PANEL)
]
CellOption = Annotated[
    str | None,
    typer.Option(
        "--cell",
        help="A shipped cell as in Python, such as 'RNN(\"relu\")', if the weights do not tell.",
        rich_help_panel=_PANEL,
    ),
]
WeightDtype = Annotated[
    str | None,
    typer.Option(help="Store the weights as float16, bfloat16 or int8.", rich_help_panel=_PANEL),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="OPTION=VALUE",
        help="Any option of a Spec, such as layout=batch_major.",
        rich_help_panel=_PANEL,
    ),
]


def opened(
    source: Path,
    prefix: str | None,
    cell: str | None,
    options: list[str] | None,
    backend: str = "auto",
    weight_dtype: str | None = None,
) -> Net:
    """The net in a file. Says on standard error what else the file holds, and any warning."""
    found = select(
        source,
        prefix,
        None if cell is None else shipped_cell(cell),
        overrides(options, weight_dtype),
    )
    if found.left_out:
        typer.echo(f"note: only the recurrent layers of {source} are used", err=True)
    for part in found.left_out:
        typer.echo(f"  left out: {part}", err=True)
    for warning in found.warnings:
        typer.echo(f"warning: {warning}", err=True)
    return Net(found.spec, found.weights, backend=backend)


def overrides(options: list[str] | None, weight_dtype: str | None) -> dict[str, Any]:
    """The options of a Spec that `--set` and `--weight-dtype` give."""
    chosen = {}
    for name, text in pairs("--set", options).items():
        checked_choice("an option for --set", name, _OPTIONS)
        chosen[name] = shipped_cell(text) if name == "reverse_cell" else _value(text)
    if weight_dtype and chosen.setdefault("weight_dtype", weight_dtype) != weight_dtype:
        raise ValueError("--weight-dtype and --set weight_dtype disagree")
    return chosen


def files(source: Path) -> set[Path]:
    """Every file that the net was read from."""
    return formats.files_of(str(source))


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise ValueError(f"{flag} takes NAME=VALUE, got {text!r}")
    return dict(text.split("=", 1) for text in given or ())


def shipped_cell(text: str) -> Any:
    try:
        call = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
    except SyntaxError:
        raise ValueError(f"a cell is written like GRU(reset='before'), got {text!r}") from None
    return _evaluated(call)


def _value(text: str) -> Any:
    try:
        return _evaluated(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return text


def _evaluated(node: ast.expr) -> Any:
    """Only literals and shipped cells. Since a shell eats quotes, a word is a string."""
    match node:
        case ast.Name("inf" | "nan" as word) | ast.UnaryOp(ast.USub(), ast.Name("inf" as word)):
            return float(word) * (1 if isinstance(node, ast.Name) else -1)
        case ast.Name(word):
            return word
        case ast.Call(ast.Name(word), arguments, keywords):
            checked_choice("a cell", word.lower(), tuple(_SHIPPED))
            named = {str(keyword.arg): _evaluated(keyword.value) for keyword in keywords}
            return _SHIPPED[word.lower()](*map(_evaluated, arguments), **named)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)!r} is neither a plain value nor a cell") from None
