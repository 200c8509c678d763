"""A step with axes as text, in index notation: `v2[i] = sum over j of w[i, j] * h[j]`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from recurra.graph.axes import views
from recurra.graph.axes.derive import derive
from recurra.graph.axes.index_maps import IndexMap
from recurra.graph.axes.recurrence import ARRAYS
from recurra.graph.axes_step import AxesStep
from recurra.graph.derive import gradient_port
from recurra.graph.nodes import OpNode, ordered
from recurra.graph.operations import Cost, Op
from recurra.graph.printing import ATOM, expression

_LETTERS = "ijklmnopqrstuvwzabcdefgh"  # one for each axis that a node can have
_DEEPEST = 3  # operations within one another; a deeper expression gets a name
Index = Sequence[str]


def listings(step: AxesStep) -> tuple[list[str], list[str]]:
    """The lines of the forward step, and of the backward step if it is to be differentiated."""
    plain = step.recurrence.plain
    forward = [(f"next {_name(old.attr.name)}", "=", new) for old, new in plain.updates]
    forward += [(_name(name), "=", value) for name, value in plain.outputs]
    backward = []
    if step.wanted is not None:
        updates, terms = derive(step.recurrence, step.wanted)
        backward = [(f"next {_name(old.attr.name)}", "=", new) for old, new in updates]
        backward += [(_name(gradient_port(name)), "+=", term) for name, term in terms]
    printer = _Printer([value for _, _, value in (*forward, *backward)])
    return list(printer.lines(forward)), list(printer.lines(backward))


def _name(port: str) -> str:
    for prefix in "state:", "weight:", "scalar:":
        port = port.replace(prefix, "", 1) if port.removeprefix("d:").startswith(prefix) else port
    return port if port.isprintable() else ascii(port)


class _Printer:
    """Values are v1, v2 and so on. Element-wise ones that are used once are written inline."""

    def __init__(self, roots: list[OpNode]) -> None:
        nodes = ordered(roots)
        uses = Counter([*roots, *(a for node in nodes for a in node.args)])
        self._names: dict[OpNode, str] = {}
        self._depths: dict[OpNode, int] = {}  # of those that are written inline
        apart = {node.args[0] for node in nodes if node.op in (Op.VIEW, Op.TAKE)}
        for node in nodes:
            depth = 1 + max((self._depths.get(a, 0) for a in node.args), default=0)
            if (
                node.op.is_elementwise
                and uses[node] == 1
                and node not in apart
                and depth <= _DEEPEST
            ):
                self._depths[node] = depth

    def lines(self, results: Sequence[tuple[str, str, OpNode]]) -> Iterator[str]:
        for node in ordered([value for _, _, value in results]):
            is_inline = node in self._depths or node.op.cost is Cost.FREE or not node.args
            if not is_inline and node not in self._names:
                self._names[node] = name = f"v{len(self._names) + 1}"
                yield from self._definition(name, node)
        for name, sign, value in results:
            index = _LETTERS[: len(value.shape)]
            yield f"  {_element(name, index)} {sign} {self._text(value, index)[0]}{_shape(value)}"

    def _definition(self, name: str, node: OpNode) -> Iterator[str]:
        first = node.args[0]
        own, inner = _LETTERS[: len(node.shape)], _LETTERS[: len(first.shape)]
        if node.op in (Op.PLACE, Op.SCATTER):
            yield f"  {name} = 0{_shape(node)}"
            for part, to in views.pieces(node) if node.op is Op.PLACE else [(first, None)]:
                index = _LETTERS[: len(part.shape)]
                where = self._looked_up(node, index) if to is None else _mapped(to, index)
                yield f"  {_element(name, where)} += {self._text(part, index)[0]}"
            return
        if node.op in (Op.AXIS_SUM, Op.AXIS_MAX):
            own = "".join(letter for k, letter in enumerate(inner) if k not in node.attr)
            over = ", ".join(inner[k] for k in node.attr)
            text = f"{node.op.removeprefix('axis_')} over {over} of {self._text(first, inner)[0]}"
        elif node.op is Op.TAKE:
            text = self._text(first, self._looked_up(node, own))[0]
        else:
            text = self._computed(node, own)[0]
        yield f"  {_element(name, own)} = {text}{_shape(node)}"

    def _looked_up(self, node: OpNode, index: Index) -> Index:
        where = _mapped(node.attr.map, index)
        where[node.attr.axis] = self._text(node.args[1], index)[0]
        return where

    def _text(self, node: OpNode, index: Index) -> tuple[str, int]:
        """What stands for the element at `index`, with its precedence."""
        if node in self._depths:
            return self._computed(node, index)
        if node.op is Op.VIEW:
            return self._text(node.args[0], _mapped(node.attr, index))
        if node.op is Op.CONSTANT:
            return f"{node.attr:.8g}", ATOM
        name = _name(node.attr.name) if node.op in ARRAYS else self._names.get(node, node.op)
        return _element(name, index), ATOM

    def _computed(self, node: OpNode, index: Index) -> tuple[str, int]:
        def operand(a: OpNode, precedence: int) -> str:
            text, own = self._text(a, index)
            return text if own >= precedence else f"({text})"

        return expression(node, operand)


def _mapped(to: IndexMap, index: Index) -> list[str]:
    """The target's index, from the source's."""
    result = []
    for k, start in enumerate(to.origin):
        pairs = zip(index, to.steps, strict=True)
        terms = [i if step[k] == 1 else f"{step[k]} * {i}" for i, step in pairs if step[k]]
        terms += [str(start)] if start or not terms else []
        result.append(" + ".join(terms).replace("+ -", "- "))
    return result


def _element(name: str, index: Index) -> str:
    return f"{name}[{', '.join(index)}]" if index else name


def _shape(node: OpNode) -> str:
    return f"  ({' x '.join(map(str, node.shape))})" if node.shape else ""
