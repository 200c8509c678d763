"""Work stealing: work comes in phases, each a set of items that any thread may claim.

A host may grant fewer threads than we ask for, or run them one after another. So no thread waits
for another to arrive: it takes its own item, then any that are left, and waits only for items
that are being run. A thread that comes late finds each phase done, and catches up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from recurra.backends.cpu import abi
from recurra.base.limits import MAX_THREADS
from recurra.jit.flow import Variable, either, loop, when, while_
from recurra.jit.ir import I32, I64, VOID, IrValue, Pointer, call, const, intrinsic, select
from recurra.jit.target import Target

# An item has two counters, each on a cache line of its own: the last phase in which it was
# claimed, and the last in which it was done.
_WORDS = abi.LINE // 8
MAX_ITEMS = 2 * MAX_THREADS
COUNTER_BYTES = MAX_ITEMS * 2 * abi.LINE
_GRACE_SPINS = 64  # for an item to get done, before we take its claim's line from its owner
_SPINS_PER_YIELD = 512


def _claimed_in(counters: Pointer, item: IrValue) -> Pointer:
    return counters + item * (2 * _WORDS)


def _done_in(counters: Pointer, item: IrValue) -> Pointer:
    return _claimed_in(counters, item) + _WORDS


def clear(counters: Pointer, items: IrValue) -> None:
    with loop(0, items) as item:
        _claimed_in(counters, item).release(0)
        _done_in(counters, item).release(0)


def join(team: abi.Team, index: IrValue | int, size: IrValue | int) -> None:
    team.index, team.size, team.phase, team.tried, team.current, team.stole = (
        index,
        size,
        1,
        0,
        -1,
        0,
    )


def spin(condition: Callable[[IrValue], IrValue], relax: IrValue, target: Target) -> None:
    """Waits while `condition(spins so far)` holds, now and then giving the core to others."""
    spins = Variable(0)
    with while_(lambda: condition(spins.value)):
        spins.add(1)
        if target.architecture == "x86_64":
            intrinsic(VOID, "x86.sse2.pause")
        else:  # most Arm cores ignore `yield`, while this takes about as long as x86's pause
            intrinsic(VOID, "aarch64.isb", const(I32, 15))
        with when((spins.value % _SPINS_PER_YIELD).equals(0)):
            call(I32, relax)


@contextmanager
def claimed(team: abi.Team, items: IrValue) -> Iterator[IrValue]:
    """A loop over the items of one phase that fall to this thread."""
    item = Variable(-1)

    def advance() -> IrValue:
        for alone in either(team.size.equals(1)):
            item.set(item.value + 1 if alone else call(I64, team.claim, team.words, items))
        return (item.value >= 0) & (item.value < items)

    with while_(advance):
        yield item.value


def emit_claim(target: Target, address: IrValue, items: IrValue) -> IrValue:
    """Marks the thread's last item done, and gives the next; -1 once the whole phase is done."""
    team = abi.Team(address)
    counters, phase = team.counters, team.phase
    with when(team.current >= 0):
        _done_in(counters, team.current).release(phase)
    team.current = -1
    own = team.index * items // team.size
    with while_(lambda: (team.current < 0) & (team.tried < items)):
        foreign = team.tried > 0
        item = select(own + team.tried < items, own + team.tried, own + team.tried - items)
        team.tried += 1
        done, claim = _done_in(counters, item), _claimed_in(counters, item)
        with when(foreign & (team.stole < phase - 1)):
            spin(
                lambda spins: (done.acquire() < phase) & (spins < _GRACE_SPINS), team.relax, target
            )
        with when(~foreign | (done.acquire() < phase)):
            last = claim.acquire()
            with when(last < phase), when(claim.replace(last, phase)):
                team.current = item
                team.stole = select(foreign, phase, team.stole)
    with when(team.current < 0):
        with loop(0, items) as other:
            spin(lambda _: _done_in(counters, other).acquire() < phase, team.relax, target)
        team.phase, team.tried = phase + 1, 0
    return team.current
