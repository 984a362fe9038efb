"""Many rounds, with evaluation and checkpoints between them."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

from fedloom.data.examples import Examples, count_real_rows, real_rows, take
from fedloom.data.federation import Federation
from fedloom.errors import DataError, SettingError, name_of, quoted, user_code, whole_number
from fedloom.evaluation import pooled
from fedloom.evaluation.scoring import parts_of
from fedloom.progress import progress as progress_bar
from fedloom.runs import manifest
from fedloom.runs.checkpointer import Checkpointer
from fedloom.runs.history import Ending, Goal, Position, Record, Run, plain
from fedloom.secret import Secrets
from fedloom.training.state import State
from fedloom.training.trainer import Trainer

Callback: TypeAlias = Callable[[State, Record], object]

_TRIAL_ROWS = 32


def run(
    self: Trainer,
    rounds: int,
    *,
    validation: Federation | Examples | None = None,
    test: Federation | Examples | None = None,
    out: str | PathLike[str] | None = None,
    evaluate_every: int = 1,
    minimize: str | None = None,
    maximize: str | None = None,
    patience: int | None = None,
    start: State | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint_every: int | None = None,
    note: Any = None,
    progress: bool | None = None,
) -> Run:
    """Train until `rounds` rounds are done.

    Args:
        out: A folder that keeps the run. Running again goes on from it, to the very result of a run that
            was never interrupted.
        evaluate_every: Rounds between evaluations on `validation` and `test`. The last round has one too.
        minimize: The validation metric whose lowest value makes a state the best. By default it is "loss", or
            "objective" for a model with no loss.
        maximize: One whose highest value does, such as "accuracy".
        patience: Stop after this many evaluations in a row that find no new best.
        start: A state to begin from, in place of `init()`. Its rounds count towards `rounds`.
        callbacks: Functions `(state, metrics)` to call after each round.
        checkpoint_every: Rounds between checkpoints. By default there is one about every 15 seconds.
        note: JSON values of your own, to keep in the folder's manifest.
        progress: A terminal and a notebook get a bar unless this is False. With True, a log gets lines.
    """
    if minimize is None and maximize is None and validation is not None and not self.model.heads:
        minimize = "objective"
    goal = goal_of(minimize, maximize, patience, evaluate_every, validation is not None)
    held_out = {name: data for name, data in (("validation", validation), ("test", test)) if data is not None}
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise SettingError(f"callbacks must be a list of functions (state, metrics), not {callbacks!r}.")
    evaluate = getattr(self, "evaluate", partial(pooled.evaluate, self))  # A subclass may have its own.
    loop = _Loop(self, evaluate, whole_number("rounds", rounds, 0), held_out, goal, callbacks, progress)
    if out is None:
        if checkpoint_every is not None or note is not None:
            raise SettingError("checkpoint_every and note need a folder. Pass out= too.")
        first = loop.first_state(start)
        self.check_budget(first, loop.rounds)
        return loop.finish(Position(first), None)

    if self.clients is None:
        raise SettingError(
            "This simulation has no clients, so there is no run to keep. Use step and save_state."
        )
    with Checkpointer(out, checkpoint_every, note) as checkpointer:
        first = loop.first_state(start)
        describe = partial(manifest.describe, first, start is not None, held_out, goal)
        resumed, position = checkpointer.resume(self, first, describe, goal, loop.rounds)
        # `cohort` has to tell the truth about this run. Its noise is for this run alone.
        if not (self.secrets and resumed.secrets and self.secrets.cohorts == resumed.secrets.cohorts):
            self.secrets = resumed.secrets and Secrets(resumed.secrets.cohorts)
        return replace(loop, trainer=resumed).finish(position, checkpointer)


@dataclass(frozen=True)
class _Loop:
    trainer: Trainer
    evaluate: Callable[[State, Federation | Examples], Record]
    rounds: int
    held_out: Mapping[str, Federation | Examples]
    goal: Goal
    callbacks: Sequence[Callback]
    progress: bool | None

    def first_state(self, start: State | None) -> State:
        """Whatever is wrong shows here, and not after the rounds that come before the first evaluation."""
        state = self.trainer.init() if start is None else start
        self.trainer.engine_of(state)
        if state.round and self.rounds <= state.round:
            raise SettingError(
                f"start has done {state.round} rounds, and they count towards rounds={self.rounds}. "
                f"For {self.rounds} more, ask for {state.round + self.rounds}."
            )
        for name, data in self.held_out.items():
            rows = self._trial_rows(name, data)
            if name == "validation" and (self.goal.metric != "loss" or not self.trainer.model.heads):
                self._check_goal(plain(self.evaluate(state, rows)))
        return state

    def finish(self, position: Position, checkpointer: Checkpointer | None) -> Run:
        total, score = self.rounds - position.state.round + position.count, ""
        try:
            with progress_bar("Training", total, show=self.progress, done=position.count) as advance:
                while not self._is_over(position):
                    position = self._ended(self._next(position))
                    if checkpointer:
                        checkpointer.after_training(position)
                    for callback in self.callbacks:
                        with user_code(f"round {position.state.round}: the callback {name_of(callback)}"):
                            callback(position.state, deepcopy(position.last_record()))
                    if checkpointer:
                        checkpointer.after_callbacks(position)
                    score = self._score(position.last_record()) or score
                    advance(1, f"round {position.state.round}/{self.rounds}  {score}")
            position = self._ended(position)
            if checkpointer:
                checkpointer.save(position)
        except BaseException as error:
            if checkpointer:
                checkpointer.after_error(position, error)
            raise
        return position.as_run()

    def _is_over(self, position: Position) -> bool:
        round = position.state.round
        return round >= self.rounds or self.goal.gives_up(
            round, position.best_record(), round - position.count
        )

    def _next(self, position: Position) -> Position:
        state, metrics = self.trainer.step(position.state)
        record = plain({"round": state.round} | metrics)
        if state.round % self.goal.evaluate_every == 0:
            record |= self._held_out_metrics(state)
        return position.after(state, record, self.goal.improves(record, position.best_record()))

    def _ended(self, position: Position) -> Position:
        """The position, with its ending if the run ends there."""
        if position.ending is not None or not self._is_over(position):
            return position
        is_unseen = position.count and position.state.round % self.goal.evaluate_every
        metrics = self._held_out_metrics(position.state) if is_unseen else {}
        return replace(position, ending=Ending(metrics, self.goal.improves(metrics, position.best_record())))

    def _held_out_metrics(self, state: State) -> Record:
        return {
            f"{name}_{key}": plain(value)
            for name, data in self.held_out.items()
            for key, value in self.evaluate(state, data).items()
        }

    def _score(self, record: Record) -> str:
        keys = [f"{name}_{key}" for name in self.held_out for key in ("accuracy", "loss", "objective")]
        shown = (key for key in keys or ("loss", "objective") if isinstance(record.get(key), float))
        return next((f"{key} {record[key]:.4g}" for key in shown), "")

    def _trial_rows(self, name: str, data: Federation | Examples) -> Examples:
        for where, rows in parts_of(data, self.trainer.model.input_columns):
            if count_real_rows(rows):
                where = where if isinstance(data, Federation) else f"The {name} data"
                self.trainer.binding.check((where, rows))
                return take(real_rows(rows), slice(_TRIAL_ROWS))
        raise DataError(f"The {name} data has no rows, or only synthetic ones.")

    def _check_goal(self, metrics: Record) -> None:
        numbers = [name for name, value in metrics.items() if isinstance(value, float)]
        if self.goal.metric not in numbers:
            raise SettingError(
                f"{'maximize' if self.goal.maximize else 'minimize'} must name a validation metric that is "
                f"one number: {', '.join(map(quoted, numbers))}; not {quoted(self.goal.metric)}."
            )


def goal_of(
    minimize: str | None, maximize: str | None, patience: int | None, every: int, validated: bool
) -> Goal:
    for name, value in {"minimize": minimize, "maximize": maximize, "patience": patience}.items():
        if value is not None and not validated:
            raise SettingError(
                f"{name} needs validation data. Pass validation=; test data never picks a model."
            )
    if minimize is not None and maximize is not None:
        raise SettingError("Give a metric to minimize or one to maximize, not both.")
    metric = next((name for name in (minimize, maximize) if name is not None), "loss")
    if not isinstance(metric, str):
        raise SettingError(f'minimize and maximize take a name, as in maximize="accuracy", not {metric!r}.')
    return Goal(
        metric.removeprefix("validation_"),
        maximize is not None,
        None if patience is None else whole_number("patience", patience),
        whole_number("evaluate_every", every),
    )
