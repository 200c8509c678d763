"""A step that is really run, on copies of its arguments, and recorded."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from recurra.torch.execution.context import unwrapped
from recurra.torch.scanning.call_logger import CallLogger
from recurra.torch.scanning.custom_functions import FunctionRecorder
from recurra.torch.scanning.draws import foreign_state
from recurra.torch.scanning.dry_run import StepValues
from recurra.torch.scanning.outer_lists import OuterLists
from recurra.torch.scanning.problem import Problem, Results
from recurra.torch.scanning.recording import Recording, Unsupported
from recurra.torch.scanning.tracker import storage_of
from recurra.torch.scanning.watcher import Watcher


class Trial:
    """In training every floating-point copy requires a gradient, as it may at a later step.

    If the step cannot be recorded, `recording` is None. Unsupported is raised only if the results
    are of no use either. With `logs_calls`, it also writes a call log for later dry runs.
    """

    recorder: FunctionRecorder

    def __init__(
        self,
        problem: Problem,
        arguments: Results,
        earlier: "Trial | None" = None,
        logs_calls: bool = False,
    ) -> None:
        self._training = training = torch.is_grad_enabled()
        recorder = FunctionRecorder(training, earlier.recorder.storages if earlier else ())
        self.recorder, self._pretended = recorder, set[Tensor]()
        self._random_state = torch.get_rng_state() if earlier and earlier.recorder.draws else None
        before, lists = foreign_state(), OuterLists(problem.step)
        with saving_plainly():
            carry, x = ([self._copy(leaf) for leaf in leaves] for leaves in arguments)
            sources = tuple(map(recorder.track, carry)), tuple(map(recorder.track, x))
            self.call_logger = CallLogger(recorder, (carry, x)) if logs_calls else None
            with (
                (watcher := Watcher(recorder)),
                self.call_logger or contextlib.nullcontext(),
                recorder,
            ):
                self.results = problem.call(carry, x)
        if foreign_state() != before:  # two steps that are alike would prove nothing
            recorder.refuse(
                "draws from `random` or `numpy.random` (use torch.rand and torch.where)"
            )
        for name, tensor in lists.grown():
            if recorder.is_tracked(tensor):
                recorder.refuse(f"adds a tensor to the list `{name}` (return it in y instead)")
                if not self._is_real(tensor) and not tensor._is_view():
                    tensor.detach_()  # the user keeps it, and the loop's would have no history
        self.writes_arguments = any(storage_of(leaf) in recorder.written for leaf in (*carry, *x))
        self.recording: Recording | None = None
        try:
            self.recording = self._finished(*sources)
        except Unsupported as refusal:
            recorder.refusal = refusal
        if watcher.scalar_indexing:
            results = self.recording and (self.recording.new_carry, self.recording.y)
            if not (results and watcher.scalar_indexing.are_harmless(recorder.events, results)):
                raise recorder.refusal or Unsupported("changes a view that a tensor has indexed")

    @property
    def values(self) -> StepValues:
        recorder = self.recorder
        return StepValues(self.results, recorder.operands, recorder.numbers, recorder.draws)

    def _copy(self, leaf: Tensor) -> Tensor:
        may_have_gradient = leaf.is_floating_point() or leaf.is_complex()
        if self._training and may_have_gradient and not leaf.requires_grad:
            leaf = leaf.clone() if leaf.is_inference() else leaf.detach()
            self._pretended.add(leaf.requires_grad_())
        return leaf.clone(memory_format=torch.contiguous_format)

    def _finished(self, carry: Any, x: Any) -> Recording:
        recorder = self.recorder
        if recorder.pending and not recorder.refusal:
            recorder.settle()
        if any(leaf.layout is not torch.strided for part in self.results for leaf in part):
            recorder.refuse("returns a sparse tensor")
        if recorder.refusal:
            raise recorder.refusal
        new_carry, y = (tuple(map(recorder.reference, unwrapped(part))) for part in self.results)
        recorder.record_backwards()
        if recorder.refusal:
            raise recorder.refusal
        # PyTorch lets a number on the CPU meet tensors on any device.
        elsewhere = not all(tensor.is_cpu for tensor in recorder.seen)
        devices = {t.device for t in recorder.seen if t.ndim or not t.is_cpu} if elsewhere else ()
        if len(devices) > 1:
            raise Unsupported(f"uses the devices {' and '.join(sorted(map(str, devices)))}")
        events, count = tuple(recorder.events), len(recorder.numbers)
        return Recording(carry, x, events, new_carry, y, count, self._training)

    def plain_results(self) -> Results:
        """The results, with a history only where the loop's results would have one."""
        if not self._pretended:
            return self.results
        carry, y = ([v if self._is_real(v) else v.detach() for v in part] for part in self.results)
        return carry, y

    def _is_real(self, tensor: Tensor) -> bool:
        """Whether its history reaches a leaf that truly requires a gradient."""
        waiting: list[Any] = [tensor.grad_fn]
        visited = {None, tensor.grad_fn}
        while tensor.grad_fn and waiting:
            node = waiting.pop()
            if hasattr(node, "variable") and node.variable not in self._pretended:
                return True
            fresh = {edge for edge, _ in node.next_functions} - visited
            visited |= fresh
            waiting += fresh
        return tensor.grad_fn is None

    def difference(self, first: "Trial") -> Unsupported | None:
        """Why this step is not the same computation as the `first`, if it is not."""
        own, other = self.recorder, first.recorder
        if own.refusal:
            return own.refusal
        if self.recording != first.recording:
            pairs = zip(own.events, other.events, strict=False)
            site = next((getattr(a, "site", None) for a, b in pairs if a != b), None)
            return Unsupported("does other operations at its second step than at its first", site)
        if any(storage_of(t) not in own.written and t.any() for t in own.blank):
            return Unsupported("fills a tensor by code that is none of PyTorch's operators")
        is_global = any(d.drawn.is_cpu and not d.kwargs.get("generator") for d in own.draws)
        if is_global and _same(self._random_state, torch.get_rng_state()):
            return Unsupported("sets the state of PyTorch's random numbers")
        if not all(map(_same, own.numbers, other.numbers)):
            return Unsupported("uses a Python number that changes from step to step")
        values = [[*r.operands, *(p for d in r.draws for p in d.parameters)] for r in (own, other)]
        is_other = self._parameters() != first._parameters() or self._reads_elsewhere(first)
        if is_other or not all(map(_same, *values)):
            return Unsupported("closes over a tensor that changes from step to step")
        return None

    def _reads_elsewhere(self, first: "Trial") -> bool:
        """As with `rain[t]`, whose first two values may well be equal."""
        own, other = self.recorder, first.recorder
        pairs = [*zip(own.operands, other.operands, strict=True)]
        if len(own.outside) == len(other.outside):  # else the first step has filled a cache
            pairs += zip(own.outside, other.outside, strict=True)
        found = ((a, b) for a, b in pairs if not (own.has_made(a) or other.has_made(b)))
        return any(_place(a) != _place(b) for a, b in found)

    def _parameters(self) -> list[tuple[int, Any]]:
        """Where the tensors lie that the step found in place, and that get gradients."""
        recorder = self.recorder
        found = [t for t in (*recorder.outside, *recorder.operands) if t.requires_grad]
        return [_place(t) for t in found if not recorder.has_made(t)]


def _place(tensor: Tensor) -> tuple[int, Any]:
    return storage_of(tensor), tensor.storage_offset()


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))
    return bool(a == b or (a != a and b != b)) or isinstance(a, torch.Generator)


def saving_plainly() -> Any:
    """Hides a trial from saved-tensor hooks: a checkpoint must see the same tensors each time."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged)
    return contextlib.nullcontext()


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.data
