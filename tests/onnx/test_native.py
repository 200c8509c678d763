"""What the session writes by itself: protocol buffers, a shared object, and code for both CPUs."""

import subprocess

import numpy as np
import onnx
import pytest

from onnx_graphs import Case
from processes import run_python
from recurra.base.system import elf_stub
from recurra.loading.onnx import constants, schema, wire
from recurra.loading.onnx.graphs import OnnxModel


def test_the_numbers_are_onnxs():
    def number(message, name):
        return message.DESCRIPTOR.fields_by_name[name].number

    data = "dims float_data int32_data int64_data raw_data double_data"
    for message, names, numbers in [
        (onnx.GraphProto, "node name initializer input output value_info", schema.GraphField),
        (onnx.NodeProto, "input output name op_type attribute domain", schema.NodeField),
        (onnx.AttributeProto, "name f i s t g floats ints strings type", schema.AttributeField),
        (onnx.ModelProto, "ir_version graph opset_import functions", schema.ModelField),
        (
            onnx.TensorProto,
            f"data_type name external_data data_location {data}",
            schema.TensorField,
        ),
    ]:
        ours = [value for key, value in vars(numbers).items() if key.isupper()]
        assert ours == [number(message, name) for name in names.split()]
    for name, type in schema.ELEMENT_TYPES.items():
        assert onnx.helper.tensor_dtype_to_np_dtype(type).name == name


def test_reading_and_splicing_agree_with_protobuf():
    attributes = {"a": -3, "b": [1, -(2**40)], "c": 0.5, "d": [0.25, 2.0], "e": "é", "f": ["x", ""]}
    proto = Case(attributes=attributes | {"g": 0, "h": 0.0}).model()
    model = OnnxModel(proto.SerializeToString())
    (node,) = model.recurrent_nodes
    assert node.attributes == attributes | {"hidden_size": 6, "g": 0, "h": 0.0}
    proto.graph.node[0].name = "long" * 9000
    replaced = wire.field(schema.GraphField.NODE, proto.graph.node[0].SerializeToString())
    assert (
        b"".join(wire.spliced(model.message, {node.message: replaced})) == proto.SerializeToString()
    )


def test_damaged_models_raise_only_value_errors():
    whole, random, refused = Case().model().SerializeToString(), np.random.default_rng(0), 0
    for _ in range(400):
        data = bytearray(whole)
        data[random.integers(200)] = random.integers(256)
        try:
            for node in OnnxModel(bytes(data)).recurrent_nodes:
                assert isinstance(node.attributes, dict)
                for name in node.inputs[1:3]:
                    constants.recipe(node.graph, name)
                    constants.element_type(node.graph, name)
        except ValueError:
            refused += 1
    assert 50 < refused < 350


def test_the_operator_compiles_for_both_processors_and_imports_nothing():
    run_python(
        """
        from recurra.backends.cpu.hardware import ISAS
        from recurra.jit import compiler, elf
        from recurra.onnx.runtime import compute

        for name in "sse2", "neon":
            data = compiler.compile_object(str(compute.generate()), ISAS[name].target("linux"))
            assert not [one for one in elf.symbols(data) if one.name and not one.section]
        """
    )


@pytest.mark.slow
def test_the_shared_object_loads_on_aarch64(tmp_path):
    (tmp_path / "object.so").write_bytes(elf_stub.image("entry", 0x123456789A, "aarch64"))
    (tmp_path / "main.c").write_text(
        "#include <dlfcn.h>\n#include <stdio.h>\n"
        'int main(void) { printf("%p", dlsym(dlopen("./object.so", RTLD_NOW), "entry")); }'
    )
    subprocess.run(["aarch64-linux-gnu-gcc", "main.c"], cwd=tmp_path, check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "a.out"]
    assert subprocess.check_output(command, cwd=tmp_path) == b"0x123456789a"
