"""Fast path for small calls: all but the arrays is bound ahead, as Python's share can dominate."""

import functools
import operator
from collections.abc import Callable, Sequence

from recurra.backends.cpu import abi
from recurra.backends.cpu.runtime.launch import Launch
from recurra.backends.cpu.runtime.process import runtime
from recurra.base import memory
from recurra.base import threads as setting
from recurra.base.limits import MAX_THREADS
from recurra.base.threads import Threads
from recurra.stack.schedule import Array

Function = Callable[..., object]
_ABSENT = (None,) * (len(abi.Fixed) - 2)  # the fixed slots behind the scratch and the weights


def bound(
    plan: Callable[[Threads], Launch],
    ports: Sequence[str],
    packed: Array | None,
    threads: Threads | None,
) -> Function | None:
    """A function of the arrays `ports`, or None if the call needs more than one native call."""
    first = plan(threads or setting.in_effect())  # a forced algorithm is refused here
    widest = first if threads else plan(Threads(MAX_THREADS))
    slots = [*first.tables.buffers, *(first.tables.weights if packed is None else ())]
    if widest.plan.in_pieces or not {*ports} <= {*slots}:
        return None
    if widest.plan.threads == 1 or (threads and threads.host):
        run = _launcher(widest, packed)
    else:
        run = _on_own_threads(plan, packed, threads)
    if list(ports) == slots:
        return run
    arranged = operator.itemgetter(*(ports.index(s) if s in ports else -1 for s in slots))
    return lambda *arrays: run(*arranged((*arrays, None)))


def _launcher(launch: Launch, packed: Array | None) -> Function:
    run, header = runtime().run, launch.header
    if launch.shared:
        scratch, room = launch.shared
        return functools.partial(run, header, scratch, room if packed is None else packed, *_ABSENT)

    borrow, give_back, size = memory.scratch.borrow, memory.scratch.give_back, launch.memory_bytes

    def call(*arrays: object) -> None:
        block = borrow("the scratch memory", size)
        room = block[launch.scratch_bytes :] if packed is None else packed
        run(header, block, room, *_ABSENT, *arrays)
        give_back(block)

    return call


def _on_own_threads(
    plan: Callable[[Threads], Launch], packed: Array | None, threads: Threads | None
) -> Function:
    """Plans again when the user's thread count has changed, or a fork has ended the workers."""
    native = runtime()

    def prepare() -> tuple[Threads | None, object, Function]:
        chosen, workers = setting.current, native.workers
        launch = plan(threads or setting.in_effect())
        native.ensure_threads(launch.own_threads)
        return chosen, workers, _launcher(launch, packed)

    prepared: tuple[Threads | None, object, Function] = None, None, native.run

    def call(*arrays: object) -> object:
        nonlocal prepared
        chosen, workers, run = prepared
        if chosen is not setting.current or workers is not native.workers:
            _, _, run = prepared = prepare()
        return run(*arrays)

    return call
