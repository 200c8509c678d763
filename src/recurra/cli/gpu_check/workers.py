"""Runs cases in processes of their own, so that a fault or a hang costs one case and no more."""

import collections
import concurrent.futures
import contextlib
import multiprocessing.connection
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from recurra.backends.interface import CannotRun
from recurra.base.system import system
from recurra.cli.gpu_check.machine import Machine
from recurra.cli.gpu_check.results import FAILED, NO_FIT, NOT_RUN, Case, Outcome, Outcomes

_LATE = Outcome(NOT_RUN, "the time ran out")


class Workers:
    """Processes that start at their first case, and end with the `with` block."""

    def __init__(
        self, machine: Callable[[], Machine], count: int, deadline: float, patience: float
    ) -> None:
        """`deadline` is on the monotonic clock. A case that takes `patience` seconds has hung."""
        self._workers = [_Worker(machine) for _ in range(count)]
        self._deadline, self._patience = deadline, patience
        self._threads = concurrent.futures.ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ctrl-C does not reach the workers, which have process groups of their own."""
        self._deadline = 0
        for worker in self._workers:
            worker.stop()
        self._threads.shutdown()
        for worker in self._workers:  # one may have been starting
            worker.stop()

    def run(self, cases: Sequence[Case], alone: bool = False) -> list[Outcomes]:
        """With `alone`, one case at a time."""
        outcomes: list[Outcomes] = [_LATE] * len(cases)
        waiting = collections.deque(enumerate(cases))

        def attend(worker: _Worker) -> None:
            with contextlib.suppress(IndexError):
                while (left := self._deadline - time.monotonic()) > 0:
                    index, case = waiting.popleft()
                    outcomes[index] = worker.run(case, left, self._patience)

        list(self._threads.map(attend, self._workers[: 1 if alone else len(cases)]))
        return outcomes


class _Worker:
    def __init__(self, machine: Callable[[], Machine]) -> None:
        self._machine = machine
        self._process: Any = None

    def run(self, case: Case, left: float, patience: float) -> Outcomes:
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(theirs, self._machine))
            process.start()
            self._process = process
            theirs.close()
        try:
            self._pipe.send(case)
            if not self._pipe.poll(min(left, patience)):
                self.stop()
                return _LATE if left < patience else Outcome(FAILED, f"hung for {patience:.0f} s")
            answer: tuple[Outcomes, bool] = self._pipe.recv()
        except (EOFError, ConnectionError):
            return Outcome(FAILED, f"the process died with code {self.stop(grace=5)}")
        outcome, healthy = answer
        if not healthy:
            self.stop()
        return outcome

    def stop(self, grace: float = 0) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        multiprocessing.connection.wait([process.sentinel], grace)
        system.kill_process_group(process.pid)
        process.kill()
        process.join()
        code: int | None = process.exitcode
        return code


def attempt(machine: Machine, case: Case) -> Outcomes:
    """A method that is forced may not exist on this GPU, which is no fault."""
    torch.manual_seed(0)
    try:
        outcome = case.check(machine, *case.arguments)
    except CannotRun as error:
        if "does not fit" not in str(error):
            raise
        outcome = Outcome(NO_FIT, str(error).partition("(")[2].removesuffix(")"))
    machine.wait()
    return outcome


def _serve(pipe: Any, new_machine: Callable[[], Machine]) -> None:
    system.lead_process_group()
    torch.set_num_threads(1)
    machine = new_machine()
    with contextlib.suppress(EOFError, ConnectionError):  # the command has ended
        while True:
            case, healthy = pipe.recv(), True
            try:
                outcome = attempt(machine, case)
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome(FAILED, f"{type(error).__name__}: {error}")
                try:
                    machine.wait()
                except RuntimeError:
                    healthy = False
            pipe.send((outcome, healthy))
