"""Records `autograd.Function`s, which the dispatcher does not show.

A Function's forward runs with autograd off, and its outputs get a history only afterwards. That is
how they are found. Once the step has run, each one's backward is run and recorded too.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from recurra.torch.scanning.recorder import Recorder
from recurra.torch.scanning.recording import Custom, Tracked, Unsupported
from recurra.torch.scanning.sites import users_site
from recurra.torch.scanning.tracker import storage_of
from recurra.torch.scanning.watcher import Watcher

# The backward of each calls the user's code, or autograd itself.
_NOT_PURE = {
    "BackwardHookFunctionBackward": "runs a module that has a backward hook",
    "CheckpointFunctionBackward": "uses a reentrant checkpoint",
}


class _Found(NamedTuple):
    position: int  # of its event
    node: Any
    outputs: list[Tensor]
    inputs: list[Any]  # a reference for each edge of the node, if one was found


class FunctionRecorder(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, training: bool, earlier: Iterable[int] = ()) -> None:
        super().__init__(training, earlier)
        self._found: list[_Found] = []

    def settle(self) -> None:
        nodes: dict[Any, dict[int, Tensor]] = {}
        for tensor in self.pending:
            if tensor.requires_grad and (node := tensor.grad_fn) is not None:
                if isinstance(node, BackwardCFunction) and self.is_tracked(tensor):
                    nodes.setdefault(node, {})[tensor.output_nr] = tensor
                elif type(node).__name__ == "CppFunction":
                    self.refuse("uses an autograd function that is written in C++")
        for node, outputs in nodes.items():
            if all(node is not found.node for found in self._found):
                self._note_function(node, [outputs[k] for k in sorted(outputs)])
        # A Function's forward may go on, and return any of them.
        if torch.is_grad_enabled():
            self.pending.clear()

    def _note_function(self, node: Any, outputs: list[Tensor]) -> None:
        if reason := _NOT_PURE.get(type(node).__name__):
            self.refuse(reason)
            return
        inputs = [self._behind(edge, node) for edge in node.next_functions]
        references = tuple(self.reference(output) for output in outputs)
        renamed = []
        for output, reference in zip(outputs, references, strict=True):
            address = storage_of(output)
            shared = (t for t in self.seen if t is not output and t.grad_fn is not None)
            if any(self.is_tracked(t) and storage_of(t) == address for t in shared):
                self.renamed[id(output)] = self.new_number()  # it is a view of an input
            renamed.append(self.renamed.get(id(output), reference.storage))
        self._found.append(_Found(len(self.events), node, outputs, inputs))
        self.events.append(Custom(references, tuple(renamed), (), (), (), (), users_site()))

    def _behind(self, edge: tuple[Any, int], user: Any) -> Any:
        """The reference to the tensor that an edge of autograd's graph leads to."""
        node, number = edge
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self.reference(node.variable)
        for tensor in (*reversed(self.seen), *self.outside):
            if tensor.grad_fn is node and tensor.output_nr == number:
                return self.reference(tensor)
        self.refuse(f"gives {_name(user)} a tensor that its forward does not use,")
        return None

    def record_backwards(self) -> None:
        """Is called after the step."""
        self.training = False  # autograd is off in a backward, but a second derivative enters it
        for position, node, outputs, inputs in self._found:
            event, events, draws = self.events[position], self.events, len(self.draws)
            assert isinstance(event, Custom)
            self.events = []
            try:
                cotangents, gradients = self._backward(node, outputs)
            except Exception as error:
                reason = f"uses {_name(node)}, whose backward raised {error!r},"
                raise Unsupported(reason, event.site) from error
            finally:
                self.events, inner = events, self.events
            if len(self.draws) > draws:
                raise Unsupported(f"uses {_name(node)}, whose backward is random,", event.site)
            pairs = [p for p in zip(inputs, gradients, strict=True) if all(p)]
            events[position] = event._replace(
                inputs=tuple(source for source, _ in pairs),
                cotangents=cotangents,
                events=tuple(inner),
                gradients=tuple(gradient for _, gradient in pairs),
            )

    def _backward(self, node: Any, outputs: list[Tensor]) -> tuple[tuple[Tracked, ...], list[Any]]:
        """What the backward was given for each output, and what it returned for each edge."""
        given = [
            torch.zeros(m.shape, dtype=m.dtype, device=outputs[0].device)
            for m in node._input_metadata
        ]
        cotangents = tuple(self.track(given[output.output_nr]) for output in outputs)
        with torch.no_grad(), Watcher(self), self.below_autograd():
            returned = node.apply(*given)
            returned = returned if isinstance(returned, tuple) else (returned,)
            needed = (g for g, needs in zip(returned, node.needs_input_grad, strict=False) if needs)
            found = [next(needed) if edge else None for edge, _ in node.next_functions]
            return cotangents, [None if g is None else self.reference(g) for g in found]


def _name(node: Any) -> str:
    return type(node).__name__.removesuffix("Backward")
