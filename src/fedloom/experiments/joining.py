"""Whether each client gains by joining: the federated model beside its baselines, on the same test rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.data.examples import Examples, count_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.engines.engine import join_scores
from fedloom.engines.tally import Tally, result_of_each
from fedloom.errors import SettingError, quoted
from fedloom.evaluation.baselines import Choose, trained_baselines
from fedloom.evaluation.models import Models
from fedloom.evaluation.per_client import client_table
from fedloom.evaluation.pooled import pooled_scores
from fedloom.evaluation.scoring import scored
from fedloom.experiments.data import Data
from fedloom.metrics.areas import Area
from fedloom.metrics.counted import Counted
from fedloom.metrics.determination import R2
from fedloom.runs.history import Goal, Run, plain
from fedloom.simulation import Simulation
from fedloom.trees import Tree

KINDS = ("local", "central")
_RESAMPLES = 1000
_FEWEST_ROWS = 10
"""Resampling fewer says too little of their spread."""
_MOST_CLIENTS, _MOST_OUTPUTS, _OUTPUTS_AT_ONCE = 100, 100_000, 2**19
"""Past these there are no intervals."""


def declared(given: Sequence[str]) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not all(each in KINDS for each in given):
        raise SettingError(f'baselines must list "local", "central" or both, not {given!r}.')
    return [kind for kind in KINDS if kind in given]


def check(kinds: Sequence[str], sim: Simulation, test: Data) -> None:
    strangers = (
        (each for each in test if each not in (sim.clients or ())) if isinstance(test, Federation) else ()
    )
    for client_id in strangers if "local" in kinds else ():
        raise SettingError(
            f'baselines: client {quoted(client_id)} has test rows and none to train on, so it has no "local" model. '
            "Hold out rows of the training clients, or leave that baseline out."
        )


def compare(
    sim: Simulation, run: Run, kinds: Sequence[str], test: Data, goal: Goal | None, validation: Data | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The pooled results and the budgets; and each client's, with the intervals of its gains over training alone.

    With a `goal`, each baseline is taken at its best round on the validation data, as the run was.
    """
    assert sim.clients is not None
    clients = test if isinstance(test, Federation) else sim.clients
    trained, budget = trained_baselines(sim, run, kinds, choose=goal and _best_by(sim, goal, validation))
    models = {"federated": Models.of(sim, run.state), **trained}
    has_intervals = "local" in models and isinstance(test, Federation) and len(clients) <= _MOST_CLIENTS
    has_intervals &= bool(sim.model.heads)  # An objective has no value for each row, to resample.
    if has_intervals:
        own = dict(zip(clients, _weights(models["local"], list(clients)), strict=True))
        models["local"] = replace(models["local"], own=lambda ids: map(own.__getitem__, ids))
    pooled, results = {}, {}
    for kind, each in models.items():
        table = client_table(each, clients, test, None, tally := Tally(sim.binding.engine))
        pooled[kind] = _numbers(tally.result())
        results[kind] = {client_id: _numbers(row) for client_id, row in table.items() if row["examples"]}
    intervals = {
        client_id: _intervals(
            models["federated"], models["local"], client_id, real_rows(clients.peek(client_id))
        )
        for client_id in results["federated"]
        if has_intervals and results["federated"][client_id]["examples"] >= _FEWEST_ROWS
    }
    return {"pooled": pooled, "budget": budget}, results | {"intervals": intervals}


def _best_by(sim: Simulation, goal: Goal, validation: Data | None) -> Choose:
    assert validation is not None
    goal = goal if sim.model.heads else goal._replace(metric="objective")

    def choose(client_id: str | None, candidates: Any) -> Tree:
        """A client alone has only its own validation rows, if it has any."""
        is_own = isinstance(validation, Federation) and client_id in validation
        rows = validation.peek(client_id) if is_own else {}  # type: ignore[union-attr, arg-type]
        best, kept = None, Tree()
        for number, weights in enumerate(candidates, 1):
            if number % goal.evaluate_every == 0:
                with sim.loader.lock:
                    found = pooled_scores(Models(sim, weights), rows if count_rows(rows) else validation)
                if goal.improves(record := {f"validation_{goal.metric}": found[goal.metric]}, best):
                    best, kept = record, weights
            kept = weights if best is None else kept
        return kept

    return choose


def _weights(models: Models, ids: list[str]) -> list[Tree]:
    return list(models.own(ids)) if models.own else [models.shared] * len(ids)


def _numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in plain(metrics).items() if not isinstance(value, list)}


def _intervals(federated: Models, local: Models, client_id: str, rows: Examples) -> dict[str, list[float]]:
    """95% intervals of federated minus local, by a paired bootstrap over the client's test rows."""
    sim, count = federated.sim, count_rows(rows)
    engine, results = sim.binding.engine, list[list[dict[str, Any]]]()
    # Other metrics are the user's code, which may be too slow to call this often.
    heads = [
        replace(head, metrics=tuple(each for each in head.metrics if isinstance(each, Counted | Area | R2)))
        for head in sim.model.heads
    ]
    for models in federated, local:
        batches, size = [], 0
        for batch in scored(sim, [(_weights(models, [client_id])[0], [(client_id, rows)])]):
            size += sum(head.outputs.size for head in batch.scores if head.outputs is not None)
            if size > _MOST_OUTPUTS or any(column.dtype == object for column in batch.labels):
                return {}
            batches.append(batch)
        labels = [np.concatenate(each) for each in zip(*(batch.labels for batch in batches), strict=True)]
        scores, step = join_scores([batch.scores for batch in batches]), _OUTPUTS_AT_ONCE // size
        draws = seeds.rng(sim.seed, "bootstrap", client_id=client_id)
        results.append([])
        for start in range(0, _RESAMPLES, step):
            lengths = np.full(min(step, _RESAMPLES - start), count)
            picks = draws.integers(count, size=lengths.sum())
            resampled = [head.map(lambda column, picks=picks: column[picks]) for head in scores]  # type: ignore[misc]
            results[-1] += result_of_each(engine, [each[picks] for each in labels], lengths, resampled, heads)
    found = {}
    for name in _numbers(results[0][0]):
        gains = np.array([ours[name] - theirs[name] for ours, theirs in zip(*results, strict=True)])
        if np.isfinite(gains).mean() > 0.9:
            found[name] = np.quantile(gains[np.isfinite(gains)], [0.025, 0.975]).tolist()
    return found
