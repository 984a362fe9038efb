"""A study's runs, one after another or side by side in processes."""

import gc
import os
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fedloom.engines.device import CPU, as_device
from fedloom.engines.threads import autocast_as, autocast_settings, usable_cores
from fedloom.errors import FedloomWarning, SettingError, quoted, whole_number
from fedloom.experiments.data import SplitCache
from fedloom.experiments.experiment import Experiment
from fedloom.experiments.jobs import PlannedRun, attempt, cohort_secret
from fedloom.results.study import INDEX
from fedloom.training.cluster import Ray
from fedloom.training.cluster.failures import SentWarning
from fedloom.training.cluster.frameworks import Frameworks
from fedloom.training.cluster.processes import LostError, Process, Processes
from fedloom.training.cluster.serialization import Packed, pack_parts, tied_to
from fedloom.training.cluster.settings import check_device

Ended: TypeAlias = Iterator[tuple[int, str | None]]
Runner: TypeAlias = Callable[[list[PlannedRun], list[int], Path], Ended]
"""From all jobs, the places of those to do, and the study's folder: each place as its run ends, with any error."""

_MOST_WORKERS = 1024
_ATTEMPTS = 2


def check_workers(workers: int | Ray, experiments: Iterable[Experiment]) -> None:
    if not isinstance(workers, Ray) and whole_number("workers", workers, 1, _MOST_WORKERS) == 1:
        return
    for training in (each.training for each in experiments):
        if isinstance(training.get("workers"), Ray):
            raise SettingError(
                "Runs that go side by side cannot also spread their clients over Ray. Give fl.Ray(...) to the "
                "study's workers, and leave it out of training."
            )
        if isinstance(workers, Ray):
            check_device(as_device(training.get("device")))


@contextmanager
def runner(workers: int | Ray, splits: SplitCache) -> Iterator[Runner]:
    """Its processes start when they are first needed, and serve the tuning and the runs alike."""
    with ExitStack() as stack:
        if workers != 1:
            yield partial(_side_by_side, stack.enter_context(closing(Processes(workers))))
            return
        if not gc.get_freeze_count():
            # The frameworks are a million objects, which the collection after each run would walk again.
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield partial(_in_turn, splits)


def _in_turn(splits: SplitCache, jobs: list[PlannedRun], waiting: list[int], folder: Path) -> Ended:
    cohorts = cache(partial(cohort_secret, jobs, folder))
    for index in waiting:
        yield index, attempt(jobs[index], folder, splits, cohorts(jobs[index].run.seed))


def _side_by_side(processes: Processes, jobs: list[PlannedRun], waiting: list[int], folder: Path) -> Ended:
    if not waiting:
        return
    cohorts, left, losses = cache(partial(cohort_secret, jobs, folder)), deque(waiting), Counter[int]()
    setup = _Setup.of({index: jobs[index] for index in waiting}, folder)
    has_gpu = any(as_device(job.experiment.training.get("device")) not in (None, CPU) for job in jobs)
    idle, ready = processes.started(len(waiting), gpus=int(has_gpu)), set[Process]()
    running: dict[Future[Any], tuple[Process, int]] = {}
    while left or running:
        while left and idle:
            process, index = idle.pop(), left.popleft()
            sent = None if process in ready else setup
            running[process.submit(_do, sent, index, cohorts(jobs[index].run.seed))] = process, index
        # On Windows, Ctrl-C does not end a wait that has no limit.
        for future in wait(running, 1, FIRST_COMPLETED).done:
            process, index = running.pop(future)
            try:
                error, caught = process.result(future)
            except LostError:
                idle.append(processes.replaced(process))
                losses[index] += 1
                if losses[index] < _ATTEMPTS:
                    left.appendleft(index)  # It goes on from its last checkpoint.
                else:
                    yield index, "Its process died twice, perhaps for lack of memory. Try fewer workers."
                continue
            idle.append(process)
            ready.add(process)
            for warning in caught:
                warning.repeat()
            yield index, error


class _Worker(NamedTuple):
    jobs: dict[int, PlannedRun]
    folder: Path
    splits: SplitCache
    cores: int
    autocast: dict[str, str]


class _Setup(NamedTuple):
    """What a process needs to get the very results that the user's would. Rounding depends on the threads."""

    jobs: Packed
    folder: Path
    frameworks: Frameworks
    has_keras: bool
    """It is imported beforehand if so, since its import draws from generators that a run seeds."""
    torch_threads: int | None
    cores: int
    autocast: dict[str, str]
    working_folder: Path
    module_folders: list[str]
    prints_to_stderr: bool

    @classmethod
    def of(cls, jobs: dict[int, PlannedRun], folder: Path) -> "_Setup":
        parts = {f"Arm {quoted(run.arm)} under {quoted(run.condition)}": x for run, x, _ in jobs.values()}
        nets = {id(x.model): getattr(x.model, "net", None) for _, x, _ in jobs.values()}
        with ExitStack() as tied:
            for net in nets.values():
                tied.enter_context(tied_to(net))
            packed = pack_parts(parts, jobs)
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
        return cls(
            packed,
            folder.absolute(),
            Frameworks.here(),
            "keras" in sys.modules,
            threads,
            usable_cores(),
            autocast_settings(),
            Path.cwd(),
            sys.path,
            sys.stdout is sys.stderr,
        )

    def opened(self) -> _Worker:
        if not (self.folder / INDEX).is_file():
            raise SettingError(
                f"A worker's machine does not have the study's folder, {quoted(self.folder)}. Put it on a file "
                "system that all machines have at that path."
            )
        if self.prints_to_stderr:
            sys.stdout = sys.stderr
        if self.working_folder.is_dir():
            os.chdir(self.working_folder)
        sys.path += [each for each in self.module_folders if each not in sys.path]
        try:
            # The user's process has given these warnings already.
            with warnings.catch_warnings(action="ignore"):
                self.frameworks.adopt()
                if self.has_keras:
                    import_module("keras")
                if self.torch_threads:
                    import_module("torch").set_num_threads(self.torch_threads)
                jobs = self.jobs.open()
        except Exception as error:
            raise SettingError(
                f"A worker cannot open the study ({type(error).__name__}: {error}). Every machine needs the same "
                "packages, and your modules and data at the same paths."
            ) from error
        splits = SplitCache(self.folder / "generators", shared=True)
        return _Worker(jobs, self.folder, splits, self.cores, self.autocast)


_worker: _Worker


def _do(setup: _Setup | None, index: int, cohorts: int | None) -> tuple[str | None, list[SentWarning]]:
    """In a worker's process. `setup` comes with its first job."""
    global _worker
    if setup is not None:
        _worker = setup.opened()
        gc.freeze()
    job = _worker.jobs[index]
    if job.experiment.training.get("workers") is None:
        job = job._replace(experiment=job.experiment.changed(workers=_worker.cores))
    with warnings.catch_warnings(record=True) as caught, autocast_as(_worker.autocast):
        warnings.simplefilter("always", FedloomWarning)
        error = attempt(job, _worker.folder, _worker.splits, cohorts)
    sys.stdout.flush()  # The process will be killed.
    return error, SentWarning.distinct(caught)
