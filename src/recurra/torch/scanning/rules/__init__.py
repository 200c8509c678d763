"""How each of PyTorch's operators is written in the graph. Importing a module fills the table."""

from recurra.torch.scanning.rules import (
    activations,
    arithmetic,
    layers,
    linear_algebra,
    movement,
    reductions,
)
from recurra.torch.scanning.rules.complex_numbers import Complex, as_complex, complex_rule_for
from recurra.torch.scanning.rules.table import Context, functional_name, rule_for

__all__ = [
    "Complex",
    "Context",
    "activations",
    "arithmetic",
    "as_complex",
    "complex_rule_for",
    "functional_name",
    "layers",
    "linear_algebra",
    "movement",
    "reductions",
    "rule_for",
]
