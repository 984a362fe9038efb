import json
import multiprocessing
import time
import warnings

import numpy as np
import pytest

import fedloom as fl
from tests.runs import victim
from tests.runs.small import Seen, outcome, saved_rounds


def processes():
    """Where it exists, a fork server saves each process the seconds that importing torch takes."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.runs.victim", "fedloom.simulation", "fedloom.engines.torch.engine"]
    )
    return context


@pytest.mark.slow
def test_twenty_kills_change_nothing(tmp_path):
    """Half come at a random time, and half at a random step of a checkpoint or of making the folder."""
    folder, context, rng = tmp_path / "run", processes(), np.random.default_rng(7)
    sim, half_written = victim.scaffold_with_augmentation(), 0
    for kill in range(20):
        round = 0 if kill == 0 else 4 * kill + int(rng.integers(-1, 1))
        writes = None if kill % 2 else int(rng.integers(2, 12))
        ours, theirs = context.Pipe()
        child = context.Process(target=victim.run, args=(folder, theirs, round, writes))
        child.start()
        theirs.close()
        try:
            assert ours.poll(300) and ours.recv() == "now"
            time.sleep(rng.uniform(0, 0.03))
            if writes:
                with pytest.raises(fl.FedloomError, match="Another run is writing"):
                    sim.run(1, out=folder)
            assert child.is_alive()
        finally:
            child.kill()
            child.join()
            ours.close()
        half_written += any(folder.rglob("*.partial"))
    assert half_written

    saved, seen = max(saved_rounds(folder)), Seen()
    with warnings.catch_warnings(action="error", category=fl.FedloomWarning):
        resumed = sim.run(victim.ROUNDS, out=folder, callbacks=[seen], **victim.SETTINGS)
    whole = sim.run(victim.ROUNDS, **victim.SETTINGS)
    assert seen[0] == saved + 1 > 70
    assert outcome(resumed) == outcome(whole)
    assert len(whole.state.memory) == 12
    assert [
        json.loads(line) for line in (folder / "history.jsonl").read_bytes().splitlines()
    ] == whole.history
    assert not any(folder.rglob("*.partial"))
