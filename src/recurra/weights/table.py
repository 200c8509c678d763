"""Every system's weight layout. Both directions of conversion are derived from these rows."""

from dataclasses import replace

from recurra.weights.layout import Kind, Part, WeightLayout, WeightTensor

W, R = (Part(("weight_ih",)),), (Part(("weight_hh",)),)
BW, BR = (Part(("bias_ih",)),), (Part(("bias_hh",)),)
PROJECTION = (Part(("weight_hr",), "h"),)
SUMMED_KINDS: tuple[Kind, ...] = ("rnn", "lstm", "gru")


def joined(gates: str | None = None) -> tuple[Part, ...]:
    return (Part(("weight_ih", "weight_hh"), gates),)


def summed(gates: str | None = None) -> tuple[Part, ...]:
    return (Part(("bias_ih", "bias_hh"), gates),)


def peepholes(gates: str) -> tuple[Part, ...]:
    return (Part(("peephole",), gates),)


# The reset gate scales the candidate's recurrent bias, so that one cannot be summed.
LBR_BIAS = (*summed("zr"), Part(("bias_ih",), "n"), Part(("bias_hh",), "n"))


def features(names: str) -> frozenset[str]:
    return frozenset(names.split())


_MXNET = WeightLayout(
    title="MXNet",
    lstm="ifgo",
    gru="rzn",
    names=("l{layer}_{name}", "r{layer}_{name}"),
    tensors=(
        WeightTensor("i2h_weight", W),
        WeightTensor("h2h_weight", R),
        WeightTensor("i2h_bias", BW, exists="always"),
        WeightTensor("h2h_bias", BR, exists="always"),
        WeightTensor("h2r_weight", PROJECTION),
    ),
    features=features("reset_after projection"),
)

LAYOUTS = {
    "pytorch": WeightLayout(
        title="PyTorch",
        lstm="ifgo",
        gru="rzn",
        names=("{name}_l{layer}", "{name}_l{layer}_reverse"),
        tensors=(
            WeightTensor("weight_ih", W),
            WeightTensor("weight_hh", R),
            WeightTensor("bias_ih", BW, exists="any bias"),
            WeightTensor("bias_hh", BR, exists="any bias"),
            WeightTensor("weight_hr", PROJECTION),
        ),
        features=features("reset_after projection"),
    ),
    "onnx": WeightLayout(
        title="ONNX",
        lstm="iofg",
        gru="zrn",
        scope="layer",
        tensors=(
            WeightTensor("W", W),
            WeightTensor("R", R),
            WeightTensor("B", BW + BR),
            WeightTensor("P", peepholes("iof")),
        ),
        activations=None,
        features=features(
            "reset_after reset_before peepholes forget_from_input gate_clip reverse sum "
            "gate_activation candidate_activation output_activation reverse_activations"
        ),
    ),
    "cudnn": WeightLayout(
        title="cuDNN",
        lstm="ifgo",
        gru="rzn",
        flat="weight_space",
        tensors=(
            WeightTensor("W", W),
            WeightTensor("R", R),
            WeightTensor("projection", PROJECTION),
            WeightTensor("bW", BW),
            WeightTensor("bR", BR),
        ),
        features=features("reset_after projection read_cell_clip skip"),
    ),
    "miopen": WeightLayout(
        title="MIOpen",
        lstm="ifog",
        gru="zrn",
        scope="layer",
        flat="w",
        tensors=(
            WeightTensor("W", W),
            WeightTensor("R", R),
            WeightTensor("bW", BW, exists="any bias"),
            WeightTensor("bR", BR, exists="any bias"),
        ),
        features=features("reset_after skip"),
    ),
    "onednn": WeightLayout(
        title="oneDNN",
        lstm="ifgo",
        gru="zrn",
        scope="stack",
        transposed=True,
        by_gate=True,
        tensors=(
            WeightTensor("weights_layer", W),
            WeightTensor("weights_iter", R),
            WeightTensor("weights_peephole", peepholes("ifo")),
            WeightTensor("weights_projection", PROJECTION),
            WeightTensor("bias", summed(), SUMMED_KINDS),
            WeightTensor("bias", LBR_BIAS, ("lbr",)),
        ),
        activations=("tanh", "relu", "leaky_relu", "sigmoid"),
        features=features(
            "reset_after reset_before attention peepholes projection wide_projection reverse sum "
            "merge_at_end"
        ),
    ),
    "openvino": WeightLayout(
        title="OpenVINO",
        lstm="figo",
        gru="zrn",
        scope="layer",
        tensors=(
            WeightTensor("W", W),
            WeightTensor("R", R),
            WeightTensor("B", summed(), SUMMED_KINDS, "always"),
            WeightTensor("B", LBR_BIAS, ("lbr",), "always"),
            WeightTensor("P", peepholes("fio")),
        ),
        activations=("tanh", "relu", "sigmoid"),
        features=features(
            "reset_after reset_before attention peepholes input_from_forget gate_clip reverse sum "
            "gate_activation candidate_activation output_activation"
        ),
    ),
    "keras": WeightLayout(
        title="Keras",
        lstm="ifgo",
        gru="zrn",
        transposed=True,
        tensors=(
            WeightTensor("kernel", W),
            WeightTensor("recurrent_kernel", R),
            WeightTensor("bias", summed(), SUMMED_KINDS),
            WeightTensor("bias", BW + BR, ("lbr",), by_part=True),
        ),
        activations=None,
        features=features(
            "reset_after reset_before reverse sum merge_at_end merge_at_end_widths "
            "gate_activation candidate_activation reverse_activations reverse_cell"
        ),
    ),
    "tensorflow": WeightLayout(
        title="TensorFlow 1",
        lstm="igfo",
        gru="rzn",
        transposed=True,
        tensors=(
            WeightTensor("kernel", joined(), ("rnn", "lstm")),
            WeightTensor("bias", summed(), ("rnn", "lstm"), "always"),
            *(WeightTensor(f"w_{gate}_diag", peepholes(gate)) for gate in "fio"),
            WeightTensor("projection/kernel", PROJECTION),
            WeightTensor("gates/kernel", joined("rz"), ("gru",)),
            WeightTensor("gates/bias", summed("rz"), ("gru",), "always"),
            WeightTensor("candidate/kernel", joined("n"), ("gru",)),
            WeightTensor("candidate/bias", summed("n"), ("gru",), "always"),
        ),
        activations=None,
        features=features(
            "reset_before peepholes projection wide_projection forget_bias stored_cell_clip "
            "proj_clip reverse sum merge_at_end merge_at_end_widths candidate_activation "
            "reverse_activations reverse_cell"
        ),
    ),
    "mxnet": _MXNET,
    "mxnet_fused": replace(_MXNET, flat="parameters"),
}
