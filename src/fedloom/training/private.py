"""DP-SGD on a client's side: its Poisson batches, and all that is refused since it would void the guarantee."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from fedloom import seeds
from fedloom.aggregate.privacy import seeded_secret
from fedloom.algorithms import Algorithm
from fedloom.augment.pipeline import Pipeline
from fedloom.augment.steps import Adder
from fedloom.augment.transforms.mixing import CutMix, MixUp
from fedloom.augment.view import Augmented
from fedloom.data.examples import count_real_rows, count_rows, take
from fedloom.data.federation import Federation
from fedloom.data.fills import filling_of
from fedloom.data.standardize import Standardize
from fedloom.data.views import Mapped, View
from fedloom.engines.balance import pooled_class_weights
from fedloom.engines.checks.rows_apart import are_alike
from fedloom.engines.model import Model
from fedloom.engines.private import Noising
from fedloom.errors import DataError, SettingError, UserCodeError, name_of, quoted
from fedloom.privacy.dpsgd import DPSGD, Spending
from fedloom.secret import Gaussian, Secrets, fresh
from fedloom.training.batches import ClientData, LocalBatches

_CLIENTS_TRIED = 32


@dataclass(frozen=True)
class PrivateTraining:
    """One client's trainings in one round."""

    privacy: DPSGD
    secret: int | None
    """With None, each training has a new one."""

    @classmethod
    def of(cls, privacy: DPSGD, seed: int, secrets: Secrets | None) -> "PrivateTraining":
        if privacy.noise_seed is not None or privacy.noise_multiplier == 0:
            return cls(privacy, seeded_secret(privacy.noise_seed or 0, seed, "rows"))
        return cls(privacy, secrets.noise if secrets else None)

    def plan(self, data: ClientData) -> Spending:
        """What its usual training spends. It follows from the settings and its size alone."""
        rows = count_rows(data.pieces[0])
        if type(data) is not ClientData or count_real_rows(data.pieces[0]) < rows:
            raise DataError(
                f"{data.where}: DP-SGD draws its own batches from real rows, so it takes neither ready-made batches "
                "nor synthetic rows."
            )
        steps = len(replace(data.schedule, share=1.0).lengths(rows, rows))
        return self.privacy.plan(rows, data.schedule.batch_size, steps)

    def batches(
        self, data: ClientData, plan: Spending, first_step: int, *, all_columns: bool
    ) -> tuple[LocalBatches, Noising]:
        if self.privacy.epsilon is not None and first_step + len(data.lengths) > plan.steps:
            raise SettingError(
                f"{data.where}: this method takes more than a round's {plan.steps:,} steps, which DPSGD's epsilon= "
                "is spread over. Give it noise_multiplier=, and every step is counted."
            )
        secret = fresh() if self.secret is None else self.secret
        secret = int.from_bytes(
            seeds.digest(secret, f"rows from step {first_step}", data.round, data.client_id)
        )
        rng = seeds.rng(secret, "batches")
        lengths = rng.binomial(plan.rows, plan.chance, len(data.lengths))
        order = np.concatenate([np.sort(rng.choice(plan.rows, count, replace=False)) for count in lengths])
        # Known draws would let a row that is added change the others' augmentation in a known way.
        hidden = replace(data, pipeline=data.pipeline.by_row(secret))
        local = hidden.batches_of(order, lengths[lengths > 0], first_step, all_columns=all_columns)
        size = round(plan.chance * plan.rows)
        noising = Noising(self.privacy.clip_norm, plan.noise, size, lengths, Gaussian(secret, "steps"), rng)
        return local._replace(steps=len(lengths)), noising


def refuse_leaks(model: Model, clients: Federation | None, algorithm: Algorithm, pipeline: Pipeline) -> None:
    """What can be known of the settings before any training."""
    if clients is None:
        raise SettingError("DP-SGD draws its own batches, so the simulation needs clients.")
    for each in pipeline.steps:
        if isinstance(each.step, Adder | MixUp | CutMix) or each.once:
            raise SettingError(
                f"{each.name} cannot go with DP-SGD: it lets one row change which others are trained on, or how, and "
                "the noise covers only a row's own gradient. Transforms of single rows, such as Flip(), can."
            )
    if algorithm.client.has_statistics:
        raise refusal_of_reading("the statistics that this method sends before the first round")
    if model.class_weight == "local" or (model.class_weight and _is_pooled(model, clients)):
        raise SettingError(
            "class_weight comes from exact counts of the clients' labels, which no epsilon covers. Under DP-SGD, "
            "give numbers of your own."
        )
    if is_scaled_by(model, clients):
        raise _fitted()
    view = clients.source
    while isinstance(view, View):
        function = view.function if isinstance(view, Mapped) else None
        if isinstance(function, Standardize) and function.is_fitted_to(Federation(view.parent)):
            raise _fitted()
        if isinstance(view, Augmented):
            raise SettingError(
                "DP-SGD cannot vouch for what augment.apply did to the rows. Give the steps as augment=."
            )
        if isinstance(view, Mapped):
            _check_map(view)
        view = view.parent


def is_scaled_by(model: Model, clients: Federation) -> bool:
    """Whether the model's inputs or targets are scaled by these clients' exact statistics."""
    scalings = model.preprocess, *(head.scale for head in model.heads)
    return any(isinstance(each, Standardize) and each.is_fitted_to(clients) for each in scalings)


def _check_map(view: Mapped) -> None:
    """Each half of a client's rows has to come out as it does among all of them."""
    for client_id in islice(view.ids, _CLIENTS_TRIED):
        rows, whole = view.parent.read(client_id), view.read(client_id)
        middle, end = count_rows(rows) // 2, count_rows(whole)
        for is_first in (True, False) if middle else ():
            with suppress(UserCodeError):  # It may need more rows than these.
                half = view.apply(take(rows, slice(middle) if is_first else slice(middle, None)), client_id)
                among = take(
                    whole, slice(count_rows(half)) if is_first else slice(end - count_rows(half), None)
                )
                if not all(are_alike(half[name], among[name]) for name in half.keys() & among.keys()):
                    raise SettingError(
                        f"client {quoted(client_id)}: map({name_of(view.function)}) makes a row depend on the others, "
                        "or on chance, so under DP-SGD one row could move every gradient. Use fixed numbers in it, "
                        "and move random changes to augment=."
                    )


def _fitted() -> SettingError:
    return SettingError(
        "A Standardize holds the clients' exact means and deviations, which no epsilon covers. Under DP-SGD, fit it "
        "to public rows, or use an Experiment, which takes them from noised sums."
    )


def refusal_of_reading(what: str) -> SettingError:
    return SettingError(
        f"No noise covers {what}. Under DP-SGD only a client's steps may read its rows, as in fedavg, fedprox and "
        "scaffold."
    )


def _is_pooled(model: Model, clients: Federation) -> bool:
    try:
        return model.class_weight == pooled_class_weights(clients, model.heads[0].target, ignore=model.ignore)
    except DataError:
        return False


def refuse_shared_fills(clients: Federation) -> None:
    if (filled := filling_of(clients.source)) and filled.own:
        raise SettingError(
            "The table's gaps hold exact means over all clients, so one client's rows are in the others' and no "
            "epsilon covers that. Under privacy give from_table a constant fill=, or use an Experiment, which "
            "fills them with noised means."
        )
