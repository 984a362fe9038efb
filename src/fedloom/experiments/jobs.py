"""One run of a study, in whichever process it is done."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedloom.aggregate.privacy import needs_secrets, noise_in, seeded_secret
from fedloom.errors import FedloomError
from fedloom.experiments.data import SplitCache
from fedloom.experiments.experiment import Experiment, Trial, is_finished
from fedloom.experiments.tuning import TuningTrial, score_of
from fedloom.results.outcome import TRAINING
from fedloom.results.study import StudyResult
from fedloom.results.tuning import StudyRun
from fedloom.runs.folder import read_secrets
from fedloom.runs.states import frozen_in
from fedloom.secret import Secrets, fresh
from fedloom.training.sampling import Poisson


class PlannedRun(NamedTuple):
    run: StudyRun
    experiment: Experiment
    kind: type[Trial] = Trial


def as_found(job: PlannedRun, result: StudyResult) -> StudyRun:
    run, experiment, kind = job
    folder = result.folder / run.folder
    if not is_finished(experiment, folder):
        return run
    return replace(
        run, status="finished", score=score_of(folder, result.metric) if kind is TuningTrial else None
    )


def attempt(job: PlannedRun, folder: Path, splits: SplitCache, cohorts: int | None) -> str | None:
    """Do the run in the study's folder. Gives what went wrong, if anything did."""
    try:
        with frozen_in(folder / "frozen"):
            _paired(job, folder, splits, cohorts).run(False)
    except Exception as error:
        return str(error) if isinstance(error, FedloomError) else f"{type(error).__name__}: {error}"
    finally:
        # Networks are cycles that hold arrays, which Python would be slow to free.
        gc.collect()
    return None


def cohort_secret(jobs: Sequence[PlannedRun], folder: Path, seed: int) -> int | None:
    """What a seed's arms draw their cohorts from, if one of them is private. Its runs' folders keep it."""
    jobs = [job for job in jobs if job.run.seed == seed]
    if not any(needs_secrets(job.experiment.algorithm.aggregator) for job in jobs):
        return None
    kept = (read_secrets(folder / job.run.folder / TRAINING) for job in jobs)
    return next((each.cohorts for each in kept if each and each.cohorts != seed), fresh())


def _paired(job: PlannedRun, folder: Path, splits: SplitCache, cohorts: int | None) -> Trial:
    """Arms share their cohorts and never their noise, or one arm's model would uncover another's."""
    run, experiment, kind = job
    trial = kind(experiment, run.seed, folder / run.folder, splits)
    simulation = trial.simulation
    privacy = noise_in(simulation.algorithm.aggregator)
    if privacy is not None and privacy.noise_seed is not None:
        simulation.secrets = Secrets(run.seed, seeded_secret(privacy.noise_seed, run.seed, run.folder))
    elif cohorts is not None and (privacy or isinstance(simulation.settings()["sampler"], Poisson)):
        simulation.secrets = Secrets(cohorts)
    return trial
