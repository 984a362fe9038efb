"""A list of steps, checked and unwrapped, each with a random stream of its own."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from fedloom.augment.steps import Adder, Once, Only, Transform, check_takes_context
from fedloom.augment.transforms.wrappers import wrap
from fedloom.errors import SettingError, name_of


@dataclass(frozen=True)
class Scheduled:
    """A step without its `Only` and `Once`, beside what they said."""

    step: Transform | Adder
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


def _as_step(step: Any) -> Transform | Adder:
    if isinstance(step, type):
        raise SettingError(f"{step.__name__} is a class. Make a step of it: {step.__name__}(...).")
    if not callable(step):
        raise SettingError(
            f"{step!r} is not an augmentation step. Give a step such as fl.augment.Flip(), or a function "
            "(batch, context) -> batch."
        )
    wrapped: Transform | Adder = wrap(step)
    advice = (
        " If it resizes or normalises, give it to fl.Model(preprocess=...), so that evaluation gets it too."
    )
    check_takes_context(wrapped, "(batch, context), where a batch is a dict of columns", advice)
    return wrapped


def _describe(step: object, name: Callable[[object], str] = name_of) -> str:
    """The step's name, with that of the code that it wraps: `Add(mirror)`."""
    settings = fields(step) if is_dataclass(step) else ()
    wrapped = getattr(step, settings[0].name) if settings else None
    return f"{name(step)}({name(wrapped)})" if callable(wrapped) else name(step)


def _identify(code: object) -> str:
    # Lambdas share one name, so their instructions tell them apart.
    body = getattr(code, "__code__", None)
    return f"{body.co_code.hex()}{body.co_names}" if body and body.co_name == "<lambda>" else name_of(code)
