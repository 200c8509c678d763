"""One call of `scan`, checked and flattened: what the loop and the compiled step both run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.base.limits import checked_size
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.scanning import trees

Step = Callable[[Any, Any], tuple[Any, Any]]
Results = tuple[list[Tensor], list[Tensor]]  # the leaves of a carry, and those of y
_MOST_SHOWN = 6  # leaves, in the note on an error


class Problem:
    """In `xs` and `reset`, time is the first axis."""

    def __init__(
        self,
        step: Step,
        init: Any,
        xs: Any,
        dim: int,
        reverse: bool,
        steps: int | None,
        lengths: Tensor | Sequence[int] | None,
        reset: Tensor | None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, got {type(step).__name__}")
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"dim must be an integer, got {dim!r}")
        if not isinstance(reverse, bool):
            raise TypeError(f"reverse must be True or False, got {reverse!r}")
        self.step, self.dim, self.reverse = step, dim, reverse
        self.carry_structure, self.init = trees.flatten(init, "init")
        self.x_structure, given = trees.flatten(xs, "xs")
        if torch.float64 in [leaf.dtype for leaf in (*self.init, *given)]:
            self.init = trees.leaves(self.carry_structure, init, "init", torch.float64)
        # A tensor on the device of the call. A number on the CPU may go with any device.
        leaves = [*self.init, *given] or [torch.zeros(())]
        self.placed = next((leaf for leaf in leaves if not leaf.is_cpu), leaves[0])
        self.y_structure: trees.Structure = None
        self.y_shapes: list[torch.Size] | None = None
        self.steps = self._count(given, steps)
        self.xs = [x.movedim(dim, 0) for x in given] if dim else given
        self.reset = None if reset is None else self._checked_reset(reset)
        self.lengths = None if lengths is None else self._checked_lengths(lengths)
        self.batch: int | None = None  # known only where lengths or reset give it
        self.longest = self.steps
        if self.reset is not None:
            self.batch = self.reset.shape[1]
        if self.lengths is not None:
            self.batch = len(self.lengths)
            self.longest = int(self.lengths.max()) if self.batch else 0
        if self.batch is not None:
            self._require_rows([leaf.shape for leaf in self.init], self.carry_structure, "init")

    def _count(self, xs: list[Tensor], steps: int | None) -> int:
        source = None if steps is None else f"steps is {steps}"
        if steps is not None:
            steps = checked_size("steps", steps, 2**62, 0)
        for k, x in enumerate(xs):
            if not -x.ndim <= self.dim < x.ndim:
                shape = tuple(x.shape)
                raise ArgumentError(f"{self._x_name(k)} of shape {shape} has no axis {self.dim}")
            if steps is None:
                steps = x.shape[self.dim]
            elif x.shape[self.dim] != steps:
                source = source or f"{self._x_name(0)} has {steps}"
                raise ArgumentError(
                    f"{self._x_name(k)} has {x.shape[self.dim]} steps, but {source}"
                )
        if steps is None:
            raise ArgumentError("steps must be given when xs holds no tensor")
        return steps

    def _x_name(self, leaf: int) -> str:
        return trees.names(self.x_structure, "xs")[leaf]

    def _checked_reset(self, reset: Tensor) -> Tensor:
        if not isinstance(reset, Tensor) or reset.dtype is not torch.bool:
            got = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
            raise TypeError(f"reset must be a tensor of booleans, got {got}")
        if reset.ndim != 2 or reset.shape[bool(self.dim)] != self.steps:
            expected = f"[batch, {self.steps}]" if self.dim else f"[{self.steps}, batch]"
            raise ArgumentError(f"reset must have the shape {expected}, got {list(reset.shape)}")
        return reset.t() if self.dim else reset

    def _checked_lengths(self, given: Tensor | Sequence[int]) -> Tensor:
        lengths = torch.as_tensor(given, device="cpu")
        whole = not (lengths.is_floating_point() or lengths.is_complex())
        if lengths.numel() and (not whole or lengths.dtype is torch.bool):
            raise TypeError(f"lengths must be integers, got {lengths.dtype}")
        if lengths.ndim != 1 or (self.reset is not None and len(lengths) != self.reset.shape[1]):
            raise ArgumentError(f"lengths must have the shape [batch], got {list(lengths.shape)}")
        lengths = lengths.to(torch.int64, copy=True)
        if len(wrong := lengths[(lengths < 0) | (lengths > self.steps)]):
            raise ArgumentError(f"lengths must be between 0 and {self.steps}, got {int(wrong[0])}")
        return lengths

    def _require_rows(self, shapes: list[torch.Size], structure: Any, name: str) -> None:
        for k, shape in enumerate(shapes):
            if self.batch not in shape:
                given = "reset" if self.lengths is None else "lengths"
                raise ArgumentError(
                    f"{given} has {self.batch} rows, but {trees.names(structure, name)[k]} "
                    f"of shape {tuple(shape)} has no axis of that length"
                )

    @property
    def has_no_rows(self) -> bool:
        """An empty leaf beside others, as for no features, is not that."""
        shapes = [*(leaf.shape for leaf in self.init), *(x.shape[1:] for x in self.xs)]
        return any(shape[:1] == (0,) for shape in shapes)

    @property
    def times(self) -> range:
        """The steps that some row has, in the order in which they run."""
        return range(self.longest)[:: -1 if self.reverse else 1]

    def call(self, carry: list[Tensor], x: list[Tensor]) -> Results:
        """Runs the user's step once, and checks what it returns."""
        result = self.step(
            trees.rebuild(self.carry_structure, iter(carry)),
            trees.rebuild(self.x_structure, iter(x)),
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = type(result).__name__
            got += f" of {len(result)}" if isinstance(result, tuple | list) else ""
            raise TypeError(f"step must return a pair (carry, y), got a {got}")
        new = trees.leaves(self.carry_structure, result[0], "carry")
        if self.y_shapes is None:
            self.y_structure, y = trees.flatten(result[1], "y")
            return new, y
        return new, trees.leaves(self.y_structure, result[1], "y")

    def check(self, results: Results) -> None:
        """Raises if the carry's shapes are not those of `init`, or y's those of the first y."""
        carry, y = results
        if self.y_shapes is None:
            self.y_shapes = [leaf.shape for leaf in y]
            if self.batch is not None:
                self._require_rows(self.y_shapes, self.y_structure, "y")
        for k, (old, new) in enumerate(zip(self.init, carry, strict=True)):
            if old.shape != new.shape:
                raise _changed(trees.names(self.carry_structure, "carry")[k], old.shape, new.shape)
        for k, (shape, new) in enumerate(zip(self.y_shapes, y, strict=True)):
            if shape != new.shape:
                raise _changed(trees.names(self.y_structure, "y")[k], shape, new.shape)

    def how_step_is_called(self) -> str:
        """A note for an error: most mistakes in a call show only deep within the step."""

        def listed(structure: trees.Structure, name: str, shapes: list[torch.Size]) -> str:
            pairs = zip(trees.names(structure, name), shapes, strict=True)
            parts = [f"{leaf} of shape {tuple(shape)}" for leaf, shape in pairs]
            return ", ".join(parts[:_MOST_SHOWN] + ["..."] * (len(parts) > _MOST_SHOWN))

        carry = listed(self.carry_structure, "carry", [leaf.shape for leaf in self.init])
        x = listed(self.x_structure, "x", [leaf.shape[1:] for leaf in self.xs])
        source = f"{x}, from {self.steps} steps along dim={self.dim} of xs" if x else "no x"
        lines = [
            "scan calls `carry, y = step(carry, x)`, and the carry must keep the shapes of init.",
            f"Here step is given {carry or 'no carry'}; and {source}.",
        ]
        if getattr(self.x_structure, "kind", None) is list:
            lines.append("If xs is a list of steps, pass torch.stack(xs).")
        if all(leaf.ndim == 0 for leaf in self.init) and any(x.ndim > 1 for x in self.xs):
            lines.append("init is not broadcast: for a state of zeros, pass torch.zeros(shape).")
        return "\n".join(lines)

    def result(self, results: Results) -> tuple[Any, Any]:
        """What `scan` returns, given the last carry and the ys with time first."""
        carry, ys = results
        if self.dim:
            ys = [y.movedim(0, max(-y.ndim, min(self.dim, y.ndim - 1))) for y in ys]
        return (
            trees.rebuild(self.carry_structure, iter([leaf.contiguous() for leaf in carry])),
            trees.rebuild(self.y_structure, iter([y.contiguous() for y in ys])),
        )


def _changed(name: str, old: torch.Size, new: torch.Size) -> ArgumentError:
    return ArgumentError(f"step changes the shape of {name} from {tuple(old)} to {tuple(new)}")
