"""Every system's weight layout. Both directions of conversion are derived from these rows."""

from dataclasses import replace

from recurra.weights.layout import Kind, Layout, Part, Tensor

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


_MXNET = Layout(
    title="MXNet",
    lstm="ifgo",
    gru="rzn",
    names=("l{layer}_{name}", "r{layer}_{name}"),
    tensors=(
        Tensor("i2h_weight", W),
        Tensor("h2h_weight", R),
        Tensor("i2h_bias", BW, exists="always"),
        Tensor("h2h_bias", BR, exists="always"),
        Tensor("h2r_weight", PROJECTION),
    ),
    features=features("reset_after projection"),
)

LAYOUTS = {
    "pytorch": Layout(
        title="PyTorch",
        lstm="ifgo",
        gru="rzn",
        names=("{name}_l{layer}", "{name}_l{layer}_reverse"),
        tensors=(
            Tensor("weight_ih", W),
            Tensor("weight_hh", R),
            Tensor("bias_ih", BW, exists="any bias"),
            Tensor("bias_hh", BR, exists="any bias"),
            Tensor("weight_hr", PROJECTION),
        ),
        features=features("reset_after projection"),
    ),
    "onnx": Layout(
        title="ONNX",
        lstm="iofg",
        gru="zrn",
        scope="layer",
        tensors=(
            Tensor("W", W),
            Tensor("R", R),
            Tensor("B", BW + BR),
            Tensor("P", peepholes("iof")),
        ),
        activations=None,
        features=features(
            "reset_after reset_before peepholes forget_from_input gate_clip reverse sum "
            "gate_activation candidate_activation output_activation reverse_activations"
        ),
    ),
    "cudnn": Layout(
        title="cuDNN",
        lstm="ifgo",
        gru="rzn",
        flat="weight_space",
        tensors=(
            Tensor("W", W),
            Tensor("R", R),
            Tensor("projection", PROJECTION),
            Tensor("bW", BW),
            Tensor("bR", BR),
        ),
        features=features("reset_after projection read_cell_clip skip"),
    ),
    "miopen": Layout(
        title="MIOpen",
        lstm="ifog",
        gru="zrn",
        scope="layer",
        flat="w",
        tensors=(
            Tensor("W", W),
            Tensor("R", R),
            Tensor("bW", BW, exists="any bias"),
            Tensor("bR", BR, exists="any bias"),
        ),
        features=features("reset_after skip"),
    ),
    "onednn": Layout(
        title="oneDNN",
        lstm="ifgo",
        gru="zrn",
        scope="stack",
        transposed=True,
        by_gate=True,
        tensors=(
            Tensor("weights_layer", W),
            Tensor("weights_iter", R),
            Tensor("weights_peephole", peepholes("ifo")),
            Tensor("weights_projection", PROJECTION),
            Tensor("bias", summed(), SUMMED_KINDS),
            Tensor("bias", LBR_BIAS, ("lbr",)),
        ),
        activations=("tanh", "relu", "leaky_relu", "sigmoid"),
        features=features(
            "reset_after reset_before attention peepholes projection wide_projection reverse sum "
            "merge_at_end"
        ),
    ),
    "openvino": Layout(
        title="OpenVINO",
        lstm="figo",
        gru="zrn",
        scope="layer",
        tensors=(
            Tensor("W", W),
            Tensor("R", R),
            Tensor("B", summed(), SUMMED_KINDS, "always"),
            Tensor("B", LBR_BIAS, ("lbr",), "always"),
            Tensor("P", peepholes("fio")),
        ),
        activations=("tanh", "relu", "sigmoid"),
        features=features(
            "reset_after reset_before attention peepholes input_from_forget gate_clip reverse sum "
            "gate_activation candidate_activation output_activation"
        ),
    ),
    "keras": Layout(
        title="Keras",
        lstm="ifgo",
        gru="zrn",
        transposed=True,
        tensors=(
            Tensor("kernel", W),
            Tensor("recurrent_kernel", R),
            Tensor("bias", summed(), SUMMED_KINDS),
            Tensor("bias", BW + BR, ("lbr",), by_part=True),
        ),
        activations=None,
        features=features(
            "reset_after reset_before reverse sum merge_at_end merge_at_end_widths "
            "gate_activation candidate_activation reverse_activations reverse_cell"
        ),
    ),
    "tensorflow": Layout(
        title="TensorFlow 1",
        lstm="igfo",
        gru="rzn",
        transposed=True,
        tensors=(
            Tensor("kernel", joined(), ("rnn", "lstm")),
            Tensor("bias", summed(), ("rnn", "lstm"), "always"),
            *(Tensor(f"w_{gate}_diag", peepholes(gate)) for gate in "fio"),
            Tensor("projection/kernel", PROJECTION),
            Tensor("gates/kernel", joined("rz"), ("gru",)),
            Tensor("gates/bias", summed("rz"), ("gru",), "always"),
            Tensor("candidate/kernel", joined("n"), ("gru",)),
            Tensor("candidate/bias", summed("n"), ("gru",), "always"),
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
