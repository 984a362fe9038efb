"""A run that tells its parent when to kill it."""

import os
import sys
import threading
import warnings

import jax

import fedloom as fl
from tests.runs.small import blank_network, clients, rows, simulation

ROUNDS = 83
SETTINGS = {"validation": rows(16, seed=50), "evaluate_every": 3}


def scaffold_with_augmentation():
    augment = [fl.augment.Share(rows(8, seed=60), count=4), fl.augment.Noise(0.2)]
    algorithm = fl.algorithms.scaffold(fl.optim.SGD(0.2), fl.optim.SGD(1.0, momentum=0.5))
    return simulation(
        blank_network(), clients(12), algorithm, clients_per_round=3, augment=augment, workers=2
    )


def run(folder, pipe, round, writes):
    """Say "now" after `round`, and go on; or with `writes`, stand still at that change to the folder after it."""
    warnings.simplefilter("error", fl.FedloomWarning)
    jax.config.update("jax_compilation_cache_dir", str(folder.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    left = writes if round == 0 else None

    def watch_files(event, arguments):
        nonlocal left
        changes = event in ("os.rename", "os.remove") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if (
            left
            and changes
            and str(arguments[0]).startswith(str(folder))
            and "lock" not in str(arguments[0])[-5:]
        ):
            left -= 1
            if not left:
                pipe.send("now")
                threading.Event().wait()

    def watch_rounds(state, metrics):
        nonlocal left
        if state.round == round and writes:
            left = writes
        elif state.round == round:
            pipe.send("now")
        elif state.round == round + 3 and not writes:
            threading.Event().wait()  # However slow the parent is, rounds remain for the next kill.

    sys.addaudithook(watch_files)
    scaffold_with_augmentation().run(
        ROUNDS, out=folder, checkpoint_every=2, callbacks=[watch_rounds], **SETTINGS
    )
