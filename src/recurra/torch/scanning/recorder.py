"""Watches the operators of a step as it really runs, and writes down those on tracked tensors."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from recurra.base.limits import MAX_NODES
from recurra.torch.execution import context
from recurra.torch.scanning import draws, operators
from recurra.torch.scanning.operators import Operator
from recurra.torch.scanning.recording import Call, Check, Draw, Number, Operand, Tracked
from recurra.torch.scanning.sites import in_an_argument_check, users_site
from recurra.torch.scanning.tracker import Tracker, root_of, storage_of

READS_A_VALUE = "reads a tensor's value into Python (by `if`, `item()` or the like)"
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FIXED_EXPONENTS = {-0.5, 0.5, *range(-8, 9)}


class Recorder(Tracker, TorchDispatchMode):
    """It changes nothing that the step computes. At the first `refusal` it stops recording."""

    records_a_step = True  # for `context`, which may not import this class
    inlines = False  # whether it records every operator, and leaves numbers as they are

    def __init__(self, training: bool, earlier: Iterable[int] = ()) -> None:
        Tracker.__init__(self, training, earlier)
        TorchDispatchMode.__init__(self)  # type: ignore[no-untyped-call]
        self.numbers: list[float] = []
        self.draws: list[draws.Source] = []
        self.unrecorded: list[Any] = []  # (operator, args, kwargs, result) of each such call
        self.outside: list[Tensor] = []  # the arguments of operators that were not recorded
        self.blank: list[Tensor] = []  # made to be filled, and zero until then
        self.checking = False  # PyTorch is reading values only to check an argument
        # Results made with autograd off, until it is known whether an autograd.Function gave them.
        self.pending: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_traced` does the same at no cost for each call

    @contextlib.contextmanager
    def below_autograd(self) -> Iterator[None]:
        """Records code in which no tensor gets a history, so that none counts as detached."""
        before, self._sees_histories = self._sees_histories, False
        try:
            with self:
                yield
        finally:
            self._sees_histories = before

    def settle(self) -> None:
        """Is called before the first use of what is `pending`."""
        self.pending.clear()

    @context.never_traced
    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = operators.described(func), kwargs or {}
        if self.refusal:
            return operator.run(*args, **kwargs)
        if operator.is_plain and not (kwargs or types or self.pending or self.inlines):
            for argument in args:
                if id(argument) in self._fresh:
                    return self._plain(operator, args)
        if operator.is_composite:
            with self.below_autograd():
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if self.inlines and hasattr(func, "impl_aten"):  # one of the decompositions' primitives
            with self:
                return func.impl_aten(*args, **kwargs)
        if self.pending:
            self.settle()
        if operator.is_view:
            return self._view(operator, args, kwargs)
        tensors = _tensors([*args, *kwargs.values()] if kwargs else args)
        try:
            addresses = [storage_of(tensor) for tensor in tensors]
        except NotImplementedError:
            self.refuse(f"gives {operator.base} a sparse tensor")
            return operator.run(*args, **kwargs)
        if types:
            self.refuse(f"gives {operator.base} a {types[0].__name__}")
            return operator.run(*args, **kwargs)
        if operator.is_random:
            return self._random(operator, args, kwargs)
        if self.storages.keys().isdisjoint(addresses) and not self.inlines:
            if not self._earlier.isdisjoint(addresses):
                self.refuse("keeps a tensor from one step for the next, outside the carry")
            self.outside += tensors
            return self._untracked(operator, args, kwargs)
        if operator.base == "_local_scalar_dense":
            return self._value(operator, args[0])
        return self._tracked(operator, args, kwargs)

    def _plain(self, operator: Operator, args: Any) -> Any:
        """The commonest case of `_tracked`, with less to check."""
        try:
            given = tuple([self._argument(operator, k, a) for k, a in enumerate(args)])
        except NotImplementedError:
            self.refuse(f"gives {operator.base} a sparse tensor")
            return operator.run(*args)
        result = operator.run(*args)
        if detached := self.training and not torch.is_grad_enabled():
            self.pending.append(result)
        made = (self._result(operator, result),)
        self._add(Call(operator.name, given, (), made, False, detached, users_site()))
        return result

    def _add(self, call: Call) -> None:
        self.events.append(call)
        if len(self.events) > MAX_NODES:
            self.refuse(f"has more than {MAX_NODES} operations")

    def _view(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        source = args[0]
        if operator.written:
            self._fresh.pop(id(source), None)
        if operator.written and any(source is tensor for tensor in self.operands):
            self.refuse(f"calls {operator.base} on a tensor that it has used")
        result = operator.run(*args, **kwargs)
        if operator.base == "lift_fresh":
            self._made[storage_of(result)] = False
        if not self.is_tracked(source):
            self.unrecorded.append((operator, args, kwargs, result))
        results = [result] if isinstance(result, Tensor) else result
        if id(source) in self.renamed:
            self.renamed |= {id(view): self.renamed[id(source)] for view in results}
        self._note(results)
        return result

    def _note(self, results: Sequence[Tensor]) -> None:
        self.seen += results
        if self.training and not torch.is_grad_enabled():
            self.pending += results

    def _untracked(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        for tensor in _written(operator, args, kwargs):
            self._before_untracked_write(operator, tensor)
        result = operator.run(*args, **kwargs)
        self.unrecorded.append((operator, args, kwargs, result))
        results = _tensors([result])
        self.seen += results
        if not operator.written:
            is_zero = self._note_blank(operator, result)
            self._made |= {storage_of(t): is_zero for t in results if t.layout is torch.strided}
        return result

    def _note_blank(self, operator: Operator, result: Tensor) -> bool:
        if operator.is_blank:
            self.blank.append(result.zero_())  # so that it is the same at every step
        return operator.is_blank

    def _tracked(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        written = _written(operator, args, kwargs)
        for tensor in written:
            self._before_write(operator, tensor)
        given = tuple([self._argument(operator, k, a) for k, a in enumerate(args)])
        named = tuple(
            [
                (name, self._argument(operator, name, a))
                for name, a in kwargs.items()
                if name not in operator.written
            ]
        )
        result = operator.run(*args, **kwargs)
        results = written or (result if isinstance(result, tuple | list) else [result])
        made = tuple([self._result(operator, tensor) for tensor in results if tensor is not None])
        self._note(_tensors(results))
        self._note_blank(operator, result)
        if operator.base == "clone" and (args[0].is_conj() or args[0].is_neg()):
            self._resolved.add(storage_of(result))
        detached = self.training and not torch.is_grad_enabled()
        if written and self._has_other_history(written[0]):
            if detached or not any(t.requires_grad for t in _tensors(args)):
                made, detached = tuple(m and m._replace(detached=False) for m in made), True
            else:  # the alias gets a history of its own, and the graph can hold only one
                self._owners[storage_of(written[0])] = root_of(written[0])
        self._add(Call(operator.name, given, named, made, bool(written), detached, users_site()))
        return result

    def _result(self, operator: Operator, tensor: Any) -> Tracked | None:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            self.refuse(f"calls {operator.base}")
            return None
        if operator.written:
            return self.reference(tensor)  # type: ignore[no-any-return]
        if storage_of(tensor) in self.storages or tensor.is_conj():
            self.refuse(f"calls {operator.base}")
        return self.track(tensor)

    def _argument(self, operator: Operator, place: int | str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.reference(value)
        if isinstance(value, list | tuple):
            if operator.base in _INDEXING:
                return tuple([self._index(index) for index in value])
            return tuple([self.reference(v) if isinstance(v, Tensor) else v for v in value])
        if place not in operator.numbers or value is None or self.inlines:
            return value
        if operator.base in ("pow", "pow_") and place == 1 and value in _FIXED_EXPONENTS:
            return value
        if isinstance(value, complex):
            self.numbers += value.real, value.imag
            return Number(len(self.numbers) - 2, is_complex=True)
        self.numbers.append(value)
        return Number(len(self.numbers) - 1)

    def _index(self, index: Tensor | None) -> Any:
        """`x[torch.arange(batch), k]` does not mix the rows, so such an index is marked."""
        found = None if index is None else self.reference(index)
        if index is not None and isinstance(found, Operand) and index.dtype is torch.int64:
            return found._replace(counts=index.flatten().equal(torch.arange(index.numel())))
        return found

    def _value(self, operator: Operator, tensor: Tensor) -> Any:
        value = operator.run(tensor)
        if isinstance(value, bool) and in_an_argument_check():
            self.events.append(Check(self.reference(tensor), value))
        elif not self.checking:
            self.refuse(READS_A_VALUE)
        return value

    def _random(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if spelled := draws.spelled_out(operator.name, args, kwargs, self.is_tracked):
            with self.below_autograd():
                return spelled()
        shapes_only = operator.base.endswith(("_", "_like"))
        parameters = _tensors([*args[shapes_only:], *kwargs.values()])
        if "out" in kwargs or any(map(self.is_tracked, parameters)):
            self.refuse(f"calls {operator.base}")
        for tensor in _written(operator, args, kwargs):
            self._before_write(operator, tensor)
            if self._has_other_history(tensor) or (
                tensor.requires_grad and not torch.is_grad_enabled()
            ):
                self.refuse(f"calls {operator.base} behind autograd's back")
        result = operator.run(*args, **kwargs)
        if not isinstance(result, Tensor):
            self.refuse(f"calls {operator.base}")
        elif not self.refusal:
            self.draws.append(draws.Source(operator, args, kwargs, result.clone()))
            target = self.reference(result) if operator.written else self.track(result)
            self.events.append(Draw(target, bool(operator.written)))
        return result


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _written(operator: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    if not operator.written:
        return []
    return _tensors(kwargs.get(k) if isinstance(k, str) else args[k] for k in operator.written)
