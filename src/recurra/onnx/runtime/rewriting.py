"""The model that ONNX Runtime is given: the user's, with some nodes moved to our domain."""

from collections.abc import Mapping, Sequence

from recurra.loading.onnx import schema
from recurra.loading.onnx.graphs import OnnxModel, OnnxNode
from recurra.loading.onnx.schema import AttributeField
from recurra.loading.onnx.wire import Message, Piece, field, spliced

DOMAIN, TICKET = "ai.recurra", "ticket"
OPERATORS = {"float32": "Recurrent", "float64": "Recurrent64"}
STATES = ("initial_h", "initial_c")


def private_name(ticket: int, part: object) -> str:
    return f"{DOMAIN}/{ticket}/{part}"


def rewritten(model: OnnxModel, changes: Mapping[Message, bytes]) -> list[Piece]:
    opset = field(schema.OpsetField.DOMAIN, DOMAIN) + field(schema.OpsetField.VERSION, 1)
    return [*spliced(model.message, changes), field(schema.ModelField.OPSET, opset)]


def stand_in(
    node: OnnxNode, ticket: int, dtype: str, compute_dtype: str, further: Sequence[str]
) -> bytes:
    """Our node, between casts if its data has 16 bits. It has every output, and no empty input."""
    before, after = [], []
    inputs, wanted, outputs = node.named_inputs(), node.named_outputs(), []
    for port in ("X", *STATES):
        if port in inputs and dtype != compute_dtype:
            before.append(_cast(inputs[port], private_name(ticket, port), compute_dtype))
            inputs[port] = private_name(ticket, port)
    for port in (output.name for output in node.operator.outputs):
        direct = port in wanted and dtype == compute_dtype
        outputs.append(wanted[port] if direct else private_name(ticket, port))
        if port in wanted and not direct:
            after.append(_cast(outputs[-1], wanted[port], dtype))
    ours = _node(OPERATORS[compute_dtype], [*inputs.values(), *further], outputs, TICKET, ticket)
    ours += field(schema.NodeField.NAME, node.name) + field(schema.NodeField.DOMAIN, DOMAIN)
    return b"".join(field(schema.GraphField.NODE, one) for one in (*before, ours, *after))


def _cast(source: str, target: str, dtype: str) -> bytes:
    return _node("Cast", [source], [target], "to", schema.ELEMENT_TYPES[dtype])


def _node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], key: str, value: int
) -> bytes:
    """A node with one integer attribute."""
    attribute = field(AttributeField.NAME, key) + field(AttributeField.INTEGER, value)
    attribute += field(AttributeField.TYPE, AttributeField.INTEGER - 1)
    fields = [
        *(field(schema.NodeField.INPUT, name) for name in inputs),
        *(field(schema.NodeField.OUTPUT, name) for name in outputs),
        field(schema.NodeField.OP_TYPE, op_type),
        field(schema.NodeField.ATTRIBUTE, attribute),
    ]
    return b"".join(fields)
