"""Writes `struct Cell`, the one generated part of a kernel: the methods that a skeleton calls.

No name from a user's cell reaches the text. Values and arrays are numbered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from recurra.backends.cuda.expressions import FUNCTIONS, draw, literal
from recurra.backends.cuda.geometry import ExchangeLayout, Round
from recurra.backends.cuda.places import Location, Source
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.graph.stage import Products
from recurra.graph.trace import Carry
from recurra.stack.schedule import final_port, initial_port

Lines = list[str]


class CellWriter:
    def __init__(self, layout: ExchangeLayout, persistent: bool = False) -> None:
        """A persistent kernel keeps vectors in registers, and never touches a special port."""
        self.arrays: list[Source] = []
        self._layout, self._persistent = layout, persistent
        self._names: dict[object, str] = {}
        self._members = ["unsigned seed[2], layer, pass_number;"]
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
            begin.append(f"load_state({value}, {first}, {column}, row);")
            end.append(f"store_state({value}, {last}, {column}, row);")
            restart.append(f"{each} {value}[e] = {literal(initial)};")
            hold.append(f"const auto new{k} = {self._value(new)};")  # states may change places
            advance.append(f"{value} = new{k};")
        self.method("begin(int row)", ["restart();", *begin])
        self.method("end(int row)", end)
        self.method("restart()", restart)
        self.method("advance()", hold + advance)

    def fetches(self, loads: dict[OpNode, Location]) -> Lines:
        """Issues loads without converting them, so that no instruction waits for the data."""
        groups: dict[tuple[int, str], Lines] = defaultdict(list)
        lines = []
        for node, place in loads.items():
            at, fetched = _position(place), self._fetched(node, place)
            if not self._persistent:  # there, rows that are not live keep what nothing uses
                lines.append(f"{fetched} = {{}};")
                if place.source.kind == "port":
                    at = f"kept(call, pass.arrays[{self._array(place.source)}], at)"
            entry = self._entry(place, at, node)
            groups[node.width, f"{at}.live && holds"].append(f"{fetched}[e] = {entry};")
        return lines + _guarded(groups)

    def arrivals(self, loads: dict[OpNode, Location]) -> Lines:
        """Converts the fetched data to float32, and adds the biases of products."""
        lines = []
        for node, place in loads.items():
            lines.append(self._assign(node, f"widen({self._fetched(node, place)}[e])"))
            lines += [] if place.source.wide else self._add_bias(node)
        return lines

    def stores(self, stores: dict[Location, OpNode]) -> Lines:
        groups: dict[tuple[int, str], Lines] = defaultdict(list)
        for place, node in stores.items():
            at, value = _position(place), f"{self._value(node)}[e]"
            where = self._where(place, at, node)
            if place.source.kind == "port" and not self._persistent:
                groups[node.width, "owns"].append(f"deliver({where}, {value});")
            elif place.source.zero_padded and not self._persistent:
                line = f"round_into(entry<Data>({where}), at.live ? {value} : 0);"
                groups[node.width, "(at.live || at.padding) && owns"].append(line)
            else:
                line = f"round_into({self._entry(place, at, node)}, {value});"
                groups[node.width, f"{at}.live && owns"].append(line)
        return _guarded(groups)

    def pads(self, stores: dict[Location, OpNode]) -> Lines:
        groups: dict[tuple[int, str], Lines] = defaultdict(list)
        for place, node in stores.items():
            if place.source.kind == "port" or place.source.zero_padded:
                groups[node.width, "owns"].append(f"pad<Data>({self._where(place, 'at', node)});")
        return _guarded(groups)

    def compute(self, nodes: Iterable[OpNode]) -> Lines:
        lines = []
        for node in nodes:
            if node.op is Op.VECTOR:
                lines += self._vector(node)
            elif node.op is Op.NOISE:
                self._prepare("layer = pinned(pass.layer), pass_number = pinned(pass.index);")
                lines.append(draw(self._value(node), node.width, node.attr))
            elif node.op is Op.SCALAR:  # it travels as the fill of an array with no memory
                index = self._array(Source("scalar", node.attr))
                lines += self._scalar(node, f"pass.arrays[{index}].fill")
            elif node.op is Op.CONSTANT:
                lines.append(self._assign(node, literal(node.attr)))
            elif node.op is not Op.STATE:
                operands = (f"{self._value(a)}[{'e' if a.width > 1 else 0}]" for a in node.args)
                lines.append(self._assign(node, FUNCTIONS[node.op].format(*operands)))
        return lines

    def exchange(self, one: Round, meanwhile: Lines) -> Lines:
        """The round's products and sums. `meanwhile` runs while the team gathers."""
        posts, regions, multiplies, collects = [], [], [], []
        for stage in one.products:
            name = self._product(stage)
            posts += [
                f"{name}.post(*this, {k}, {self._value(a)});" for k, a in enumerate(stage.reads)
            ]
            regions.append(name.upper())
            multiplies.append(f"{name}.multiply(*this);")
            for k, node in enumerate(stage.nodes):
                collects.append(f"{name}.collect(*this, {k}, {self._value(node)});")
                collects += self._add_bias(node)
        if one.products:
            multiplies.append("block_barrier();  // multiplied")
        if one.sums:
            name = self._name(one, "S")
            self._constants(name, self._layout.regions[one]._asdict())
            regions.append(name)
            for k, node in enumerate(one.sums):
                posts.append(f"post_sum<{name}>({k}, {self._value(node.args[0])});")
                collects.append(f"{self._value(node)}[0] = read_sum<{name}>({k});")
        barrier = [f"arrive<{', '.join(regions)}>();", *meanwhile, "wait();"]
        return posts + barrier + multiplies + collects

    def _entry(self, place: Location, at: str, node: OpNode) -> str:
        if not self._persistent:
            return f"entry<{_type(place)}>({self._where(place, at, node)})"
        name = self._name((place.source, node.width), "c", f"Column<{_type(place)}>")
        self._prepare(
            f"{name}.point(pass.arrays[{self._array(place.source)}], unit({node.width}, 0));"
        )
        return f"{name}({place.column}, {at}, e)"

    def _prepare(self, line: str) -> None:
        if line not in self._preparation:
            self._preparation.append(line)

    def _where(self, place: Location, at: str, node: OpNode) -> str:
        return f"{self._array(place.source)}, {place.column}, {at}, unit({node.width}, e)"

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

    def _value(self, node: OpNode) -> str:
        return self._name(node, "v", f"Value<{node.width}>")

    def _fetched(self, node: OpNode, place: Location) -> str:
        return self._name((node, place), "f", f"Value<{node.width}, {_type(place)}>")

    def _assign(self, node: OpNode, expression: str) -> str:
        return f"EACH({node.width}) {self._value(node)}[e] = {expression};"

    def _vector(self, node: OpNode) -> Lines:
        array = self._array(Source("weight", node.attr.name))
        line = f"load({self._value(node)}, {array}, {node.attr.offset}, Position{{0, true}});"
        if not self._persistent:
            return [f"{self._value(node)} = {{}};", line]
        self._prepare(line)
        return []

    def _scalar(self, node: OpNode, argument: str) -> Lines:
        if not self._persistent:
            return [self._assign(node, argument)]
        self._prepare(self._assign(node, f"as_float(pinned(as_bits({argument})))"))
        return []

    def _add_bias(self, node: OpNode) -> Lines:
        if node.op is not Op.PRODUCT or not node.attr.bias:
            return []
        bias = OpNode(Op.VECTOR, node.width, attr=node.attr.bias)
        total = f"{self._value(node)}[e] + {self._value(bias)}[e]"
        return [*self._vector(bias), self._assign(node, total)]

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
        shape |= layout.tilings[stage]._asdict() | layout.regions[stage]._asdict()
        self._constants(name.upper(), shape)
        self._members.append(f"Product<{name.upper()}> {name};")
        self._preparation.append(f"{name}.prepare(*this, {len(self.arrays)});")
        self.arrays += [Source("weight", *block) for n in stage.nodes for block in n.attr.blocks]
        return name


def _type(place: Location) -> str:
    return "float" if place.source.wide else "Data"


def _position(place: Location) -> str:
    return "turn" if place.source.kind == "turns" else "at"


def _guarded(groups: dict[tuple[int, str], Lines]) -> Lines:
    """Accesses under one condition share their address arithmetic; each under its own would not."""
    lines = []
    for (width, test), body in groups.items():
        lines += [f"EACH({width}) if ({test}({width}, e)) {{", *(f"  {one}" for one in body), "}"]
    return lines
