"""The activation functions, with PyTorch's gradients at their corners."""

import math

from recurra.graph.axes import formulas
from recurra.torch.scanning.rules.arithmetic import clamp
from recurra.torch.scanning.rules.table import rule
from recurra.torch.scanning.values import Operand, Value, lifted, where

rule("relu")(lambda x: where(x <= 0, 0, x))
rule("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
rule("leaky_relu _prelu_kernel")(lambda x, slope=0.01: where(x > 0, x, x * slope))
rule("silu")(lambda x: x * x.apply("sigmoid"))
rule("hardshrink")(lambda x, width=0.5: where(abs(x) <= width, 0, x))
rule("softshrink")(lambda x, width=0.5: where(abs(x) <= width, 0, x - where(x < 0, -width, width)))
rule("log_sigmoid_forward")(lambda x: (x.apply("min", 0) - (-abs(x)).exp().apply("log1p"), None))
rule("tanh_backward")(lambda gradient, y: gradient * (1 - y * y))
rule("sigmoid_backward")(lambda gradient, y: gradient * (1 - y) * y)
rule("threshold_backward")(lambda gradient, x, threshold: where(x <= threshold, 0, gradient))


@rule("hardtanh")
def _hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return where(x <= low, low, where(x >= high, high, x))


@rule("softplus")
def _softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    scaled = x * beta
    is_linear = scaled > threshold
    return where(is_linear, x, where(is_linear, 0, scaled).exp().apply("log1p") / beta)


@rule("elu")
def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    below = (where(x > 0, 0, x) * input_scale).apply("expm1") * alpha
    return where(x > 0, x, below) * scale


@rule("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        return 0.5 * x * (1 + inner.apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


@rule("glu")
def _glu(x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    return x.slice(dim, 0, half) * x.slice(dim, half, 2 * half).apply("sigmoid")


@rule("logit")
def _logit(x: Value, eps: Operand | None = None) -> Value:
    x = x if eps is None else clamp(x, eps, 1 - lifted(eps))
    return (x / (1 - x)).log()


rule("_softmax")(lambda x, dim, half_to_float=False: formulas.softmax(x, [dim]))
rule("_log_softmax")(lambda x, dim, half_to_float=False: formulas.log_softmax(x, [dim]))


@rule("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    """Gives zeros where everything is masked."""
    is_masked = x.detach().max(dim).eq(-math.inf)
    return where(is_masked, 0, formulas.softmax(where(is_masked, 0, x), [dim]))


rule("mish")(lambda x: x * _softplus(x).apply("tanh"))
rule("hardsigmoid")(lambda x: _hardtanh(x + 3, 0, 6) / 6)
rule("hardswish")(lambda x: x * _hardtanh(x + 3, 0, 6) / 6)
rule("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))
