"""A staged step as text that reads like Python, in the order in which it runs."""

from collections import Counter
from collections.abc import Callable, Iterator

from recurra.graph.derive import gradient_port
from recurra.graph.nodes import Columns, OpNode, WeightBlock
from recurra.graph.operations import Cost, Op
from recurra.graph.stage import Products, Section, Stage, Staged
from recurra.graph.trace import X

_TITLES = {
    Section.BEFORE: "Before the time loop, for many steps at once:",
    Section.LOOP: "In the time loop, at each step:",
    Section.AFTER: "After the time loop, for many steps at once:",
}
# Symbol and precedence. Any other operation is written as a call.
_INFIX = {
    Op.LESS: ("<", 0),
    Op.LESS_EQUAL: ("<=", 0),
    Op.EQUAL: ("==", 0),
    Op.ADD: ("+", 1),
    Op.SUB: ("-", 1),
    Op.MUL: ("*", 2),
    Op.DIV: ("/", 2),
}
ATOM = 3
_LONGEST = 40  # characters; a longer expression gets a name


def expression(node: OpNode, text: Callable[[OpNode, int], str]) -> tuple[str, int]:
    """An operation and its precedence. `text` gives an operand that binds at least so tightly."""
    if node.op in _INFIX:
        (symbol, own), (a, b) = _INFIX[node.op], node.args
        return f"{text(a, max(own, 1))} {symbol} {text(b, own + 1)}", own
    if node.op is Op.NEG:
        return f"-{text(node.args[0], ATOM)}", 2
    return f"{node.op}({', '.join(text(a, 0) for a in node.args)})", ATOM


class Listing:
    """`lines` is the text. Values are v1, v2 and so on; cheap ones used once are written inline."""

    def __init__(self, staged: Staged) -> None:
        step = self._step = staged.step
        self._shapes = {parameter.name: parameter.shape for parameter in step.parameters}
        self._widths = self._port_widths()
        self._texts: dict[OpNode, tuple[str, int]] = {}  # with its precedence
        self._count = 0
        stages = [one for section in staged.sections.values() for one in section]
        self._uses = Counter(a for node in step.nodes for a in node.args)
        self._uses.update(2 * [*step.roots, *(node for one in stages for node in one.reads)])
        self.lines: list[str] = []
        for section, own in staged.sections.items():
            body = [*(line for one in own for line in self._stage(one)), *self._results(section)]
            self.lines += [_TITLES[section], *(f"  {line}" for line in body or ["nothing"])]

    def text(self, node: OpNode, precedence: int = 0) -> str:
        """What stands for a value, in parentheses if it binds less tightly than `precedence`."""
        text, own = self._texts.get(node) or (self._leaf(node), ATOM)
        return text if own >= precedence else f"({text})"

    def _stage(self, stage: Stage) -> Iterator[str]:
        if isinstance(stage, Products):
            depth, width = sum(a.width for a in stage.reads), sum(n.width for n in stage.nodes)
            yield f"matrix product, {depth} -> {width} columns"
        elif any(node.op.cost is not Cost.FREE for node in stage.nodes):
            yield f"element-wise loop over {stage.width} column{'s' * (stage.width > 1)}"
        for node in stage.nodes:
            if node.op.cost is Cost.FREE:
                continue
            text, _ = self._texts[node] = self._expression(node)
            if node.op.cost is not Cost.CHEAP or self._uses[node] > 1 or len(text) > _LONGEST:
                self._count += 1
                self._texts[node] = f"v{self._count}", ATOM
                yield f"  v{self._count} = {text}"

    def _results(self, section: Section) -> Iterator[str]:
        if section is Section.LOOP:
            for leaf, _, new in self._step.carries:
                yield f"next {self.text(leaf)} = {self.text(new)}"
        if section is Section.AFTER:
            for target, value in self._step.outputs:
                yield f"{self._columns(target, value.width)} = {self.text(value)}"
            for block, left, right in self._step.gradients:
                total = gradient_port(self._block(block, left.width, right.width if right else 0))
                if right:
                    yield f"{total} += {self.text(left)}.T @ {self.text(right)}"
                else:
                    yield f"{total} += column_sums({self.text(left)})"

    def _expression(self, node: OpNode) -> tuple[str, int]:
        if node.op is not Op.PRODUCT:
            return expression(node, self.text)
        blocks, bias, transposed = node.attr
        terms = [
            f"{self.text(a)} @ {self._block(block, a.width, node.width)}"
            if transposed
            else f"{self.text(a)} @ {self._block(block, node.width, a.width)}.T"
            for block, a in zip(blocks, node.args, strict=True)
        ]
        terms += [self._block(WeightBlock(*bias), node.width)] if bias else []
        return " + ".join(terms), 1

    def _leaf(self, node: OpNode) -> str:
        match node.op:
            case Op.CONSTANT:
                return f"{node.attr:.8g}"
            case Op.SCALAR:
                return str(node.attr)
            case Op.BROADCAST:
                return self.text(node.args[0], ATOM)
            case Op.SAVED:
                return f"tape[{node.attr}]"
            case Op.NOISE:
                return f"uniform(stream={node.attr.stream})"
            case Op.VECTOR:
                return self._block(WeightBlock(*node.attr), node.width)
        return self._columns(node.attr, node.width)

    def _columns(self, where: Columns, width: int) -> str:
        name = where.name if where.name.isprintable() else ascii(where.name)
        whole = width == self._widths[where.name]
        return name if whole else f"{name}[{where.offset}:{where.offset + width}]"

    def _block(self, block: WeightBlock, height: int, width: int = 0) -> str:
        name, row, column = block
        shape, rows = self._shapes[name], f"{row}:{row + height}"
        if width and width != shape[1]:
            return f"{name}[{rows}, {column}:{column + width}]"
        return name if height == shape[0] else f"{name}[{rows}]"

    def _port_widths(self) -> dict[str, int]:
        step, widths = self._step, {X: self._step.input_size}
        leaves = [*(carry.leaf for carry in step.carries), *step.nodes]
        spans = [(node.attr, node) for node in leaves if node.op in (Op.INPUT, Op.STATE)]
        for (name, offset), value in (*spans, *step.outputs):
            widths[name] = max(widths.get(name, 0), offset + value.width)
        return widths
