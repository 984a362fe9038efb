"""Hugging Face models with LoRA, against plain PyTorch loops."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedloom as fl
from fedloom.engines.torch.tensors import address
from fedloom.experiments import Experiment, Study

pytestmark = pytest.mark.slow
WORDS = 300
TOKENS = np.random.default_rng(0).integers(1, WORDS, (18, 13))
ROWS = {"x": TOKENS[:, :-1], "y": np.where(np.arange(12) < np.arange(18)[:, None] % 7, -100, TOKENS[:, 1:])}
CLIENTS = fl.from_arrays(ROWS, fl.partition.Sizes([7, 11]))
SGD = fl.algorithms.fedavg(fl.optim.SGD(0.5))


@pytest.fixture(scope="module")
def saved(hugging_face, tmp_path_factory):
    """A small GPT-2 as `from_pretrained` finds one."""
    transformers, folder = hugging_face[0], tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": 160, "n_layer": 2, "n_head": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, **ids, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def lora(hugging_face, saved):
    transformers, peft = hugging_face

    def build(task="CAUSAL_LM", **settings):
        kind = "AutoModelForCausalLM" if task == "CAUSAL_LM" else "AutoModelForSequenceClassification"
        base = getattr(transformers, kind).from_pretrained(saved, **settings)
        return peft.get_peft_model(base, peft.LoraConfig(r=4, task_type=task, fan_in_fan_out=True))

    return build


def language_model(net, metrics=("perplexity",), loss="cross_entropy", **settings):
    return fl.Model(net, loss, metrics, inputs={"input_ids": "x"}, class_axis=-1, **settings)


def token_loss(logits, labels):
    return cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def plain_round(net, clients, rate=0.5):
    """The trained weights after FedAvg with batches of 4, and the mean loss of a token."""
    mean, total, tokens, rows = {}, 0.0, 0, sum(clients.sizes().values())
    for own in clients.values():
        local = copy.deepcopy(net).train()
        trained = {name: weight for name, weight in local.named_parameters() if weight.requires_grad}
        optimizer = torch.optim.SGD(trained.values(), rate)
        for x, y in zip(*(torch.tensor(own[name]).split(4) for name in "xy"), strict=True):
            optimizer.zero_grad()
            (loss := token_loss(local(input_ids=x).logits, y)).backward()
            optimizer.step()
            total, tokens = total + loss.item() * int((y >= 0).sum()), tokens + int((y >= 0).sum())
        for name, weight in trained.items():
            mean[name] = mean.get(name, 0) + weight.detach().float().numpy() * len(own["x"]) / rows
    return mean, total / tokens


@pytest.mark.parametrize(
    "settings",
    [{}, {"metrics": ["perplexity", "accuracy"], "output": "logits", "ignore": -100}, {"loss": token_loss}],
    ids=["from the loss", "with outputs", "own loss"],
)
def test_a_round_and_its_perplexity_are_those_of_a_plain_loop(lora, settings):
    net = lora()
    expected, loss = plain_round(net, CLIENTS)
    sim = fl.Simulation(language_model(net, **settings), CLIENTS, SGD, batch_size=4, shuffle=False)
    state, metrics = sim.step(sim.init())
    for name, weight in expected.items():
        np.testing.assert_allclose(state.weights[name], weight, atol=1e-6)
    assert metrics["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)

    trained, by_client = sim.export(state).eval(), sim.evaluate_clients(state, CLIENTS)
    for found, rows in (sim.evaluate(state, CLIENTS), ROWS), (by_client["0"], CLIENTS["0"]):
        loss = token_loss(trained(input_ids=torch.tensor(rows["x"])).logits, torch.tensor(rows["y"]))
        assert found["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)


def test_perplexity_leaves_out_label_smoothing_and_padding(lora):
    rows = {
        name: [row[: 3 + at % 9] for at, row in enumerate(TOKENS[:, at:])] for at, name in enumerate("xy")
    }
    net, clients = lora().eval(), fl.from_clients({"a": rows})
    with torch.no_grad():
        logits = torch.cat([net(input_ids=torch.tensor(x)[None]).logits[0] for x in rows["x"]])
    expected = math.exp(cross_entropy(logits, torch.tensor(np.concatenate(rows["y"]))))
    for loss in "cross_entropy", nn.CrossEntropyLoss(label_smoothing=0.3):
        sim = fl.Simulation(language_model(net, loss=loss), clients, SGD)
        assert sim.evaluate(sim.init(), clients)["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_classifier_goes_in_as_it_comes(lora):
    clients = fl.from_arrays(
        {"x": TOKENS, "y": TOKENS[:, 0] % 2, "seen": np.ones_like(TOKENS)}, fl.partition.IID(2)
    )
    net = lora("SEQ_CLS")
    expected, _ = plain_round(net, clients, 0.01)
    model = fl.Model(net, "cross_entropy", ["accuracy"], inputs={"input_ids": "x", "attention_mask": "seen"})
    sim = fl.Simulation(model, clients, fl.algorithms.fedavg(fl.optim.SGD(0.01)), batch_size=4, shuffle=False)
    state, _ = sim.step(sim.init())
    for name, weight in expected.items():
        np.testing.assert_allclose(state.weights[name], weight, atol=1e-6)
    distilled = fl.Simulation(model, clients, fl.algorithms.fedlc(fl.optim.SGD(0.01), tau=0), batch_size=4)
    assert math.isfinite(distilled.step(distilled.init())[1]["objective"])


def test_the_dropout_of_a_model_that_was_loaded_in_eval_is_on(lora):
    sim = fl.Simulation(
        language_model(lora(resid_pdrop=0.5)), CLIENTS, fl.algorithms.fedavg(fl.optim.SGD(1e-6))
    )
    assert abs(sim.step(sim.init())[1]["loss"] - sim.evaluate(sim.init(), CLIENTS)["loss"]) > 1e-3


def test_labels_that_are_not_shifted_are_refused(lora):
    clients = CLIENTS.map(lambda rows: rows | {"y": np.where(rows["y"] < 0, -100, rows["x"])})
    with pytest.raises(fl.FedloomError, match="would learn to copy"):
        fl.Simulation(language_model(lora()), clients, SGD).init()
    with pytest.raises(fl.FedloomError, match="class_axis=-1"):
        fl.Simulation(fl.Model(lora(), "cross_entropy"), CLIENTS, SGD).init()


def test_frozen_weights_are_held_once_and_neither_side_can_change_the_other(lora, tmp_path):
    net = lora()
    sim = fl.Simulation(language_model(net), CLIENTS, SGD, workers=4)
    sim.run(1, out=tmp_path)
    state = sim.run(2, out=tmp_path).state
    frozen = {name: weight for name, weight in net.named_parameters() if not weight.requires_grad}
    assert all(state.weights[name].ctypes.data == address(weight) for name, weight in frozen.items())

    before, expected = copy.deepcopy(state.weights), sim.evaluate(state, CLIENTS)
    sim.export(state).merge_and_unload()
    for weight in frozen.values():
        weight.data += 1
    assert all(np.array_equal(state.weights[name], weight) for name, weight in before.items())
    assert sim.evaluate(state, CLIENTS) == expected


def test_a_large_frozen_weight_that_forward_writes_to_is_averaged_and_put_back():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(12, WORDS)
            self.seen = nn.Parameter(torch.zeros(2**19), requires_grad=False)

        def forward(self, x):
            self.seen.data += len(x) * self.training
            return super().forward(x.float())

    net, clients = Counting(), CLIENTS.map(lambda rows: rows | {"y": rows["x"][:, 0]})
    sim = fl.Simulation(fl.Model(net, "cross_entropy"), clients, fl.algorithms.fedavg(fl.optim.SGD(1e-6)))
    first = sim.init()
    np.testing.assert_allclose(sim.step(first)[0].weights["seen"], (7 * 7 + 11 * 11) / 18, rtol=1e-6)
    assert not first.weights["seen"].any() and not net.seen.any()


def test_a_study_stores_the_frozen_weights_once(lora, tmp_path):
    def ffa():
        net = lora()
        for name, weight in net.named_parameters():
            weight.requires_grad &= "lora_A" not in name
        return net

    base = Experiment(CLIENTS, language_model(lora), SGD, rounds=1, test=ROWS)
    result = Study.vary(base, {"plain": {}, "ffa": {"model": language_model(ffa)}}, seeds=2).run(tmp_path)
    files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.safetensors")}
    frozen = sum(weight.nbytes for weight in lora().parameters() if not weight.requires_grad)
    assert not result.failed and frozen < sum(files.values()) < 1.2 * frozen
    assert len(result.outcomes["all", "ffa"][1].training().state().weights) == len([*lora().parameters()])


def test_a_frozen_bfloat16_model_stays_so_and_its_adapter_loads_in_peft(lora, hugging_face, saved, tmp_path):
    net = lora(dtype=torch.bfloat16)
    expected, _ = plain_round(net, CLIENTS)
    sim = fl.Simulation(language_model(net), CLIENTS, SGD, batch_size=4, shuffle=False)
    state = sim.run(1, out=tmp_path / "run").state
    assert {weight.dtype.name for name, weight in state.weights.items() if "lora" not in name} == {"bfloat16"}
    for name, weight in expected.items():
        np.testing.assert_allclose(state.weights[name], weight, atol=1e-6)

    sim.export(fl.RunFolder(tmp_path / "run").state()).save_pretrained(tmp_path / "adapter")
    assert sum(path.stat().st_size for path in (tmp_path / "adapter").iterdir()) < 50_000
    base = hugging_face[0].AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16)
    loaded = hugging_face[1].PeftModel.from_pretrained(base, tmp_path / "adapter")
    logits = loaded(input_ids=torch.tensor(ROWS["x"])).logits.detach().float()
    np.testing.assert_allclose(sim.predict(state, ROWS), logits, atol=0.02)


@pytest.mark.parametrize("server", [fl.optim.SGD(1.0), fl.optim.Adam(0.02)], ids=["SGD", "Adam"])
def test_a_module_that_is_all_bfloat16_trains(server):
    x = np.random.default_rng(0).normal(size=(64, 3))
    clients = fl.from_arrays({"x": x, "y": x @ [1.0, -0.5, 0.25]}, fl.partition.IID(2))
    model = fl.Model(lambda: nn.Sequential(nn.Linear(3, 1)).bfloat16(), "mse", ["r2"])
    sim = fl.Simulation(model, clients, fl.algorithms.fedavg(fl.optim.SGD(0.1), server), batch_size=8)
    state = sim.run(10 if server == fl.optim.SGD(1.0) else 100).state
    assert sim.evaluate(state, clients)["r2"] > 0.99 and sim.export(state)[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("frozen", [True, False], ids=["FFA-LoRA", "LoRA"])
def test_the_mean_of_the_factors_is_exact_only_with_a_frozen(lora, frozen):
    net = lora()
    for name, weight in net.named_parameters():
        weight.requires_grad &= not (frozen and "lora_A" in name)
    sim = fl.Simulation(language_model(net), CLIENTS, fl.algorithms.fedavg(fl.optim.Adam(0.05)), batch_size=4)
    a, b = [name for name in sim.init().weights if "lora" in name][:2]
    ends = [sim.step(sim.init(), ids)[0].weights for ids in (["0"], ["1"], ["0", "1"])]
    first, second, both = (weights[b] @ weights[a] for weights in ends)
    assert np.allclose(both, (7 * first + 11 * second) / 18, atol=1e-6) == frozen
