"""The numbers that onnx.proto gives to the fields and types that are used here."""


class ModelField:
    IR_VERSION, GRAPH, OPSET, FUNCTION = 1, 7, 8, 25


class OpsetField:
    DOMAIN, VERSION = 1, 2


class FunctionField:
    NODE = 7


class GraphField:
    NODE, NAME, INITIALIZER, INPUT, OUTPUT, VALUE_INFO = 1, 2, 5, 11, 12, 13


class NodeField:
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN = 1, 2, 3, 4, 5, 7


class AttributeField:
    NAME, FLOAT, INTEGER, TEXT, TENSOR, GRAPH, FLOATS, INTEGERS, TEXTS = range(1, 10)
    TYPE = 20  # its values are one less than the numbers of the fields above


class TensorField:
    TYPE, NAME, EXTERNAL_DATA, LOCATION = 2, 8, 13, 14
    DIMENSIONS, FLOATS, INT32S, INT64S, RAW, DOUBLES = 1, 4, 5, 7, 9, 10


class EntryField:
    KEY, VALUE = 1, 2


class ValueInfoField:
    NAME = 1
    DIMENSIONS = (2, 1, 2, 1)  # the path type.tensor_type.shape.dim


class DimensionField:
    SIZE, NAME = 1, 2


ELEMENT_TYPE_FIELD = 1  # of a tensor's type
ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}
DTYPES = {number: name for name, number in ELEMENT_TYPES.items()}
