"""Other systems' recurrent operators, each a thin mapping onto a Spec, for runtimes to build on."""

from recurra.ops import onnx, openvino, tengine
from recurra.ops.operator import Node, Operator
from recurra.ops.parameters import Parameter
from recurra.ops.ports import Port, Ports, Size
from recurra.ops.prepared import Prepared, Reorder
from recurra.ops.registry import find, register, registered, unregister

__all__ = [
    "Node",
    "Operator",
    "Parameter",
    "Port",
    "Ports",
    "Prepared",
    "Reorder",
    "Size",
    "find",
    "register",
    "registered",
    "unregister",
]

for _operator in (*onnx.OPERATORS, *openvino.OPERATORS, *tengine.OPERATORS):
    register(_operator)
