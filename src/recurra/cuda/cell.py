"""Writes `struct Cell`, the one generated part of a kernel: the methods that a skeleton calls.

No name from a user's cell reaches the text. Values and arrays are numbered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from recurra.cuda.expressions import FUNCTIONS, draw, literal
from recurra.cuda.geometry import Layout, Round
from recurra.cuda.places import Place, Source
from recurra.graph.nodes import Node
from recurra.graph.stage import Products
from recurra.graph.trace import Carry
from recurra.schedule import final_port, initial_port

Lines = list[str]


class CellWriter:
    def __init__(self, layout: Layout) -> None:
        self.arrays: list[Source] = []
        self._layout = layout
        self._names: dict[object, str] = {}
        self._members = ["unsigned seed[2];"]
        self._methods: Lines = []
        self._preparation = ["for (int k = 0; k < 2; ++k) seed[k] = call.seed ? call.seed[k] : 0;"]

    def text(self) -> str:
        self.method("prepare()", self._preparation)
        body = [
            "DEVICE Cell(const Arguments& call) : Team(call) {}",
            *self._members,
            *self._methods,
        ]
        return "\n".join(["struct Cell : Team {", *(f"  {line}" for line in body), "};", ""])

    def method(self, signature: str, lines: Iterable[str]) -> None:
        self._methods += [f"DEVICE void {signature} {{", *(f"  {line}" for line in lines), "}"]

    def state_methods(self, carries: Sequence[Carry]) -> None:
        begin, end, restart, hold, advance = [], [], [], [], []
        for k, (leaf, initial, new) in enumerate(carries):
            value, (name, column), each = self._value(leaf), leaf.attr, f"EACH({leaf.width})"
            first = self._array(Source("state", initial_port(name)))
            last = self._array(Source("state", final_port(name)))
            begin.append(f"load_state({value}, {first}, {column}, row, {literal(initial)});")
            end.append(f"store_state({value}, {last}, {column}, row);")
            restart.append(f"{each} {value}[e] = {literal(initial)};")
            hold.append(f"const auto new{k} = {self._value(new)};")  # states may change places
            advance.append(f"{value} = new{k};")
        self.method("begin(int row)", begin)
        self.method("end(int row)", end)
        self.method("restart()", restart)
        self.method("advance()", hold + advance)

    def fetches(self, loads: dict[Node, Place], position: Callable[[Place], str]) -> Lines:
        return [
            f"load({self._fetched(node, place)}, {self.where(place)}, {position(place)});"
            for node, place in loads.items()
        ]

    def arrivals(self, loads: dict[Node, Place]) -> Lines:
        """Turns what was fetched into values."""
        lines = []
        for node, place in loads.items():
            bias = "" if place.source.wide else self._plus_bias(node)
            lines.append(self._assign(node, f"widen({self._fetched(node, place)}[e]){bias}"))
        return lines

    def stores(
        self, verb: str, stores: dict[Place, Node], position: Callable[[Place], str]
    ) -> Lines:
        return [
            f"{verb}<{_type(place)}>({self._value(node)}, {self.where(place)}, {position(place)});"
            for place, node in stores.items()
        ]

    def compute(self, nodes: Iterable[Node]) -> Lines:
        lines = []
        for node in nodes:
            if node.op == "vector":
                self._vector(node)
            elif node.op == "noise":
                lines.append(draw(self._value(node), node.width, node.attr))
            elif node.op == "constant":
                lines.append(self._assign(node, literal(node.attr)))
            elif node.op != "state":
                operands = (f"{self._value(a)}[{'e' if a.width > 1 else 0}]" for a in node.args)
                lines.append(self._assign(node, FUNCTIONS[node.op].format(*operands)))
        return lines

    def exchange(self, one: Round, meanwhile: Lines) -> Lines:
        """The round's products and sums. `meanwhile` runs while the team gathers."""
        posts, spreads, multiplies, collects = [], [], [], []
        for stage in one.products:
            name = self._product(stage)
            posts += [
                f"{name}.post(*this, {k}, {self._value(a)});" for k, a in enumerate(stage.reads)
            ]
            spreads.append(f"spread<{name.upper()}>();")
            multiplies.append(f"{name}.multiply(*this);")
            for k, node in enumerate(stage.nodes):
                collects.append(f"{name}.collect(*this, {k}, {self._value(node)});")
                if bias := self._plus_bias(node):
                    collects.append(self._assign(node, f"{self._value(node)}[e]{bias}"))
        if one.products:
            multiplies.append("block_barrier();  // multiplied")
        if one.sums:
            name = self._name(one, "S")
            self._constants(name, self._layout.notices[one]._asdict())
            spreads.append(f"spread<{name}>();")
            for k, node in enumerate(one.sums):
                posts.append(f"post_sum<{name}>({k}, {self._value(node.args[0])});")
                collects.append(f"{self._value(node)}[0] = read_sum<{name}>({k});")
        meeting = ["prepare_spread();", *spreads, "arrive();", *meanwhile, "wait();"]
        return posts + meeting + multiplies + collects

    def where(self, place: Place) -> str:
        return f"{self._array(place.source)}, {place.column}"

    def array(self, place: Place) -> str:
        return f"sweep.arrays[{self._array(place.source)}]"

    def _array(self, source: Source) -> int:
        if source not in self.arrays:
            self.arrays.append(source)
        return self.arrays.index(source)

    def _name(self, thing: object, prefix: str, declaration: str = "") -> str:
        if thing not in self._names:
            self._names[thing] = name = f"{prefix}{len(self._names)}"
            if declaration:
                self._members.append(f"{declaration} {name};")
        return self._names[thing]

    def _value(self, node: Node) -> str:
        return self._name(node, "v", f"Value<{node.width}>")

    def _fetched(self, node: Node, place: Place) -> str:
        return self._name((node, place), "f", f"Value<{node.width}, {_type(place)}>")

    def _assign(self, node: Node, expression: str) -> str:
        return f"EACH({node.width}) {self._value(node)}[e] = {expression};"

    def _vector(self, node: Node) -> str:
        place = Place(Source("weight", node.attr.name), node.attr.offset)
        line = f"load_vector({self._value(node)}, {self.where(place)});"
        if line not in self._preparation:
            self._preparation.append(line)
        return self._value(node)

    def _plus_bias(self, node: Node) -> str:
        if node.op != "product" or not node.attr.bias:
            return ""
        return f" + {self._vector(Node('vector', node.width, attr=node.attr.bias))}[e]"

    def _constants(self, name: str, constants: dict[str, int]) -> None:
        listed = ", ".join(f"{key.upper()} = {int(value)}" for key, value in constants.items())
        self._members.append(f"struct {name} {{ static constexpr int {listed}; }};")

    def _product(self, stage: Products) -> str:
        name, layout, first = self._name(stage, "p"), self._layout, stage.nodes[0]
        shape = {
            "results": len(stage.nodes),
            "width": first.width,
            "operands": len(first.args),
            "depth": first.args[0].width,
            "transposed": first.attr.transposed,
            "partials": layout.partials[stage],
        }
        shape |= layout.tilings[stage]._asdict() | layout.notices[stage]._asdict()
        self._constants(name.upper(), shape)
        self._members.append(f"Product<{name.upper()}> {name};")
        self._preparation.append(f"{name}.prepare(*this, {len(self.arrays)});")
        self.arrays += [Source("weight", *block) for n in stage.nodes for block in n.attr.blocks]
        return name


def _type(place: Place) -> str:
    return "float" if place.source.wide else "Data"
