"""Runs with an objective, or a rule's own `update`. test_edits.py has the edits to them that are refused."""

import inspect
from dataclasses import replace

import pytest

import fedloom as fl
from fedloom.runs.settings import describe, has_foreign_code
from tests.runs.programs import program, rows
from tests.runs.small import Seen, at_round, outcome, simulation

pytestmark = pytest.mark.filterwarnings("error::fedloom.FedloomWarning")

SGD, algorithms = fl.optim.SGD(0.1), fl.algorithms


def distilling(mu):
    def objective(net, batch, local):
        outputs, last = net(batch["x"]), net(batch["x"], weights=local.extras["last"])
        return net.loss(outputs, batch["y"]) + mu * local.uniform() * fl.ops.mean((outputs - last) ** 2)

    class Remembering(algorithms.ClientRule):
        def update(self, client, broadcast, memory):
            result = client.train(broadcast["weights"], {"last": broadcast["weights"] | memory})
            return self.end(result)[0], result.weights

    return algorithms.Algorithm(SGD, client=Remembering(), objective=objective)


@pytest.mark.slow
@pytest.mark.parametrize("make", [program, simulation], ids=["torch", "keras"])
def test_an_interrupted_run_ends_as_a_whole_one_unless_a_constant_is_edited(tmp_path, make):
    with pytest.raises(fl.FedloomError, match="the callback"):
        make(algorithm=distilling(0.5)).run(6, out=tmp_path, callbacks=[at_round(4, OSError())])
    with pytest.raises(fl.FedloomError, match=r"(?s)holds another run.*the objective in round"):
        make(algorithm=distilling(0.6)).run(6, out=tmp_path)
    sim, seen = make(algorithm=distilling(0.5)), Seen()
    resumed = sim.run(6, out=tmp_path, callbacks=[seen])
    assert seen == [5, 6] and resumed.state.memory
    assert outcome(resumed) == outcome(sim.run(6))


@pytest.mark.slow
def test_with_no_loss_the_objective_picks_the_best_state(tmp_path):
    def objective(net, batch, local):
        return fl.ops.mean((net(batch["x"]) - batch["x"][:, :3]) ** 2)

    def run(rounds, **options):
        sim = program(
            model={"loss": None, "target": None}, algorithm=algorithms.fedavg(SGD, objective=objective)
        )
        return sim.run(rounds, validation={"x": rows(8, 50)["x"]}, patience=3, **options)

    run(2, out=tmp_path)
    resumed = run(4, out=tmp_path)
    assert outcome(resumed) == outcome(run(4))
    assert not any("loss" in name for name in resumed.history[-1])
    assert resumed.best.round == min(resumed.history, key=lambda each: each["validation_objective"])["round"]
    with pytest.raises(fl.FedloomError, match='"objective"; not "loss"'):
        run(1, minimize="loss")


@pytest.mark.slow
def test_another_head_is_another_run_where_it_can_matter(tmp_path):
    program(model={"head": "head"}).run(0, out=tmp_path / "plain")
    program().run(0, out=tmp_path / "plain")
    program(model={"head": "head"}, algorithm=algorithms.moon(SGD)).run(0, out=tmp_path / "moon")
    with pytest.raises(fl.FedloomError, match=r'model.head: "head" there, not set now'):
        program(algorithm=algorithms.moon(SGD)).run(0, out=tmp_path / "moon")


@pytest.mark.parametrize(
    "make", [algorithms.fedavg, algorithms.fednova, algorithms.scaffold, algorithms.fedbn]
)
def test_an_objective_is_described_whatever_made_the_algorithm(make):
    assert "objective" not in str(describe(make(SGD)))
    assert "'objective': {'kind': 'builtins.max'}" in str(describe(replace(make(SGD), objective=max)))


METHODS = [name for name in algorithms.__all__ if getattr(algorithms, name).__module__.endswith(f".{name}")]


@pytest.mark.parametrize("name", METHODS)
def test_a_published_method_is_known_by_all_its_settings(name):
    make = getattr(algorithms, name)
    parameters = inspect.signature(make).parameters
    given = {"client_optimizer": SGD} | {key: "head" for key in ("personal", "layers") if key in parameters}
    others = {
        "client_optimizer": fl.optim.SGD(0.2),
        "server_optimizer": fl.optim.SGD(0.5),
        "personal": "body",
        "layers": "body",
    }
    others |= {key: p.default * 2 for key, p in parameters.items() if type(p.default) in (int, float)}
    others["decay"] = 0.5
    usual = describe(make(**given))
    own = "'buffer'" if name == "fedbuff" else f"'fedloom.{name}'"  # It has no rule of its own.
    assert own in str(usual) and not has_foreign_code(usual)
    for key in others.keys() & parameters.keys():
        assert describe(make(**given | {key: others[key]})) != usual, key
