"""A run that tells its parent when to kill it."""

import os
import sys
import threading
import warnings

import numpy as np
import torch

import fedloom as fl


def rows(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(axis=1)}


ROUNDS = 83
SETTINGS = {"validation": rows(16, seed=50), "evaluate_every": 3}


def scaffold_with_augmentation():
    augment = [fl.augment.Share(rows(8, seed=60), count=4), fl.augment.Noise(0.2)]
    algorithm = fl.algorithms.scaffold(fl.optim.SGD(0.2), fl.optim.SGD(1.0, momentum=0.5))
    # A torch module has nothing to compile, which each of twenty processes would have to do again.
    model = fl.Model(lambda: torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss(), ["accuracy"])
    clients = fl.from_clients({f"c{i}": rows(8, seed=i) for i in range(12)})
    settings = {"clients_per_round": 3, "batch_size": 4, "workers": 2}
    return fl.Simulation(model, clients, algorithm, augment=augment, **settings)


def run(folder, pipe, round, writes):
    """Say "now" after `round`, and go on; or with `writes`, stand still at that change to the folder after it."""
    warnings.simplefilter("error", fl.FedloomWarning)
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
