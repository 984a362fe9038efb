"""For which clients and rounds a step runs, and which random stream is its own."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from typing import Any

from fedloom.augment.steps import Step
from fedloom.augment.transforms.wrappers import wrap
from fedloom.errors import SettingError, name_of, whole_number


@dataclass(frozen=True)
class Only:
    """Limits a step to some clients, some rounds, or both.

    `clients` is a collection of ids or a test of an id. `rounds` is a collection of round numbers, which
    count from 0, or a test of one: `Only(Flip(), rounds=range(20))`.
    """

    step: Any
    _: KW_ONLY
    clients: Iterable[str] | Callable[[str], bool] | None = None
    rounds: Iterable[int] | Callable[[int], bool] | None = None

    def __post_init__(self) -> None:
        clients, rounds = self.clients, self.rounds
        if clients is None and rounds is None:
            raise SettingError("Only needs clients=, rounds= or both.")
        if clients is not None and not callable(clients):
            ids = (
                list(clients) if isinstance(clients, Iterable) and not isinstance(clients, str) else [clients]
            )
            if not all(isinstance(client_id, str) for client_id in ids):
                raise SettingError('Only: clients must list client ids, which are text, such as ["0", "1"].')
            object.__setattr__(self, "clients", tuple(sorted(set(ids))))
        if rounds is not None and not callable(rounds) and not isinstance(rounds, range):
            if not isinstance(rounds, Iterable):
                raise SettingError(
                    f"Only: rounds must list rounds, such as range(10) or [10], not {rounds!r}."
                )
            numbers = {whole_number("Only: each of rounds", number, 0) for number in rounds}
            object.__setattr__(self, "rounds", tuple(sorted(numbers)))

    def allows(self, client_id: str, round: int) -> bool:
        """Whether the step runs for this client in this round."""
        return _admits(self.clients, client_id) and _admits(self.rounds, round)


@dataclass(frozen=True)
class Once:
    """Draws a step once for each client, so that every round sees the same result.

    An adder adds the same rows in every round. A transform changes each row in the same way in every
    epoch and round; it runs after the adders, and before the transforms that are drawn afresh.
    Nothing is stored: the step runs again with the random stream, and the `context.round`, of round 0.
    """

    step: Any


@dataclass(frozen=True)
class Scheduled:
    """A step without its `Only` and `Once`, beside what they said."""

    step: Step
    name: str
    stream: str
    limits: tuple[Only, ...]
    once: bool

    def runs(self, client_id: str, round: int) -> bool:
        return all(limit.allows(client_id, round) for limit in self.limits)


def schedule(steps: object) -> list[Scheduled]:
    """Check a list of steps, and give each a stream by its name, so that other steps do not shift it."""
    scheduled = []
    seen: Counter[str] = Counter()
    for step in steps if isinstance(steps, Iterable) and not callable(steps) else [steps]:
        limits, once = [], False
        while isinstance(step, Only | Once):
            if isinstance(step, Only):
                limits.append(step)
            else:
                once = True
            step = step.step
        step = _as_step(step)
        name = _describe(step)
        identity = _describe(step, _identify)
        scheduled.append(Scheduled(step, name, f"augment/{identity}/{seen[identity]}", tuple(limits), once))
        seen[identity] += 1
    return scheduled


def _as_step(step: Any) -> Step:
    if isinstance(step, type):
        raise SettingError(f"{step.__name__} is a class. Make a step of it: {step.__name__}(...).")
    if not callable(step):
        raise SettingError(
            f"{step!r} is not an augmentation step. Give a step such as fl.augment.Flip(), or a function "
            "(batch, context) -> batch."
        )
    return wrap(step)  # type: ignore[no-any-return]


def _describe(step: object, name: Callable[[object], str] = name_of) -> str:
    """The step's name, with that of the code that it wraps: `Add(mirror)`."""
    settings = fields(step) if is_dataclass(step) else ()
    wrapped = getattr(step, settings[0].name) if settings else None
    return f"{name(step)}({name(wrapped)})" if callable(wrapped) else name(step)


def _identify(code: object) -> str:
    # Lambdas share one name, so their instructions tell them apart.
    body = getattr(code, "__code__", None)
    return f"{body.co_code.hex()}{body.co_names}" if body and body.co_name == "<lambda>" else name_of(code)


def _admits(rule: Any, value: object) -> bool:
    return rule is None or bool(rule(value) if callable(rule) else value in rule)
