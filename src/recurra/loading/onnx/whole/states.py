"""Pairs a streaming model's state outputs with the inputs that they are fed back to."""

import difflib
from collections.abc import Mapping, Sequence

Sizes = Sequence[int | str | None]  # an open size is a name, or None


def may_equal(first: Sizes, second: Sizes) -> bool:
    pairs = zip(first, second, strict=False)
    known = (a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
    return len(first) == len(second) and all(known)


def text(shape: Sizes) -> str:
    return f"[{', '.join(str(size or '?') for size in shape)}]"


def suggested(inputs: Mapping[str, Sizes], outputs: Mapping[str, Sizes]) -> dict[str, str]:
    """Likely pairs: of shapes that may be equal, and with the most similar names first."""

    def likeness(pair: tuple[str, str]) -> float:
        return difflib.SequenceMatcher(None, *pair).ratio()

    # The first input and the first output are usually the signal and the result.
    options = [(y, x) for y in [*outputs][1:] for x in [*inputs][1:]]
    pairs: dict[str, str] = {}
    for y, x in sorted(options, key=likeness, reverse=True):
        if y not in pairs and x not in pairs.values() and may_equal(outputs[y], inputs[x]):
            pairs[y] = x
    return {y: pairs[y] for y in outputs if y in pairs}


def check(
    states: Mapping[str, str], inputs: Mapping[str, Sizes], outputs: Mapping[str, Sizes]
) -> None:
    """`states` maps outputs to inputs."""
    for y, x in states.items():
        if y not in outputs or x not in inputs or [*states.values()].count(x) > 1:
            raise ValueError(
                f"cannot feed the output {y!r} to the input {x!r}. {advice(inputs, outputs)}"
            )


def advice(inputs: Mapping[str, Sizes], outputs: Mapping[str, Sizes]) -> str:
    def listed(shapes: Mapping[str, Sizes]) -> str:
        return ", ".join(f"{name!r} {text(shape)}" for name, shape in shapes.items())

    pairs = ", ".join(f"{y}={x}" for y, x in suggested(inputs, outputs).items())
    likely = f" The states, as OUTPUT=INPUT, are probably {pairs}" if pairs else ""
    return f"The outputs are {listed(outputs)}; the inputs are {listed(inputs)}.{likely}"
