import inspect
import sys

import numpy as np
import pytest

import fedloom as fl
from fedloom import conditions, sampling
from fedloom.experiments import CNN, load_experiment, load_study
from fedloom.experiments.file.building import check
from fedloom.experiments.file.catalogue import NAMESPACES, catalogue

ARMS = ["study.arms.plain={}", "study.arms.other={}"]


def test_tables_are_calls_of_the_python_api(file):
    experiment = load_experiment(
        file,
        [
            "algorithm.server_optimizer={type='Adam', learning_rate=0.01}",
            "algorithm.aggregator=Median",
            "algorithm.weighting=uniform",
            "partition.type=Dirichlet",
            "partition.alpha=0.5",
            "augment=[{type='Only', step={type='Noise', stddev=0.1}, rounds=[0]}, 'MixUp']",
            "augment.1={type='MixUp', alpha=0.4}",
            "training.batch_size=none",
            "training.sampler=Poisson",
            "training.workers={type='Ray', actors=3}",
            "training.conditions=[{type='DropOut', probability=0.1}]",
        ],
    )
    assert experiment.algorithm == fl.algorithms.fedavg(
        fl.optim.SGD(0.3), fl.optim.Adam(0.01), aggregator=fl.aggregate.Median(), weighting="uniform"
    )
    assert experiment.partition == fl.partition.Dirichlet(4, 0.5)
    assert experiment.augment == [fl.augment.Only(fl.augment.Noise(0.1), rounds=[0]), fl.augment.MixUp(0.4)]
    assert experiment.training == {
        "batch_size": None,
        "sampler": sampling.Poisson(),
        "workers": fl.Ray(3),
        "conditions": [conditions.DropOut(0.1)],
    }


def test_every_default_of_the_api_can_be_written_in_a_file():
    defaults = [
        parameter
        for maker in catalogue([*NAMESPACES, "data", "networks"]).values()
        for parameter in inspect.signature(maker).parameters.values()
        if type(parameter.default) in (bool, int, float, str)
    ]
    assert len(defaults) > 50
    for parameter in defaults:
        check(parameter.default, parameter.annotation)


def test_a_new_type_keeps_the_keys_that_it_takes(file):
    changes = ["model.type=CNN", "model.hidden=[5]", "model.channels=[2]", "model.standardize=false"]
    assert load_experiment(file, changes).model.net == CNN([2], [5])
    model = load_experiment(file, [*changes, "model.type=MLP"]).model
    assert (model.net.hidden, model.standardize) == ((5,), False)


def test_an_arm_and_a_condition_can_change_one_table(file):
    study = load_study(
        file,
        [
            *ARMS,
            "study.arms.other.algorithm.weighting=uniform",
            'study.conditions."rate 0.1".algorithm.client_optimizer.learning_rate=0.1',
        ],
    )
    plain, other = study.experiments["rate 0.1"].values()
    assert other.algorithm == fl.algorithms.fedavg(fl.optim.SGD(0.1), weighting="uniform")
    assert plain.algorithm.weighting == "examples" and plain.train is other.train


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("round=3", ['"round"', 'mean "rounds"']),
        ("rounds=ten", ["rounds", "whole number"]),
        ("rounds=0", ["rounds", "at least 1"]),
        ("batch_size=3", ["training.batch_size"]),
        ("training.batchsize=3", ["training", 'mean "batch_size"']),
        ("training.shuffle=no", ["training.shuffle", "true or false"]),
        ("training.device=gpu:99", ['"gpu:99"', "sees only"]),
        ("training.clients_per_round=9", ["clients_per_round", "only 4"]),
        ("algorithm.type=FedAvg", ["algorithm.type", 'mean "fedavg"']),
        ("algorithm.weighting=unifrom", ["algorithm.weighting", 'mean "uniform"']),
        ("algorithm.client_optimizer.type=adam", ["algorithm.client_optimizer.type", 'mean "Adam"']),
        ("algorithm.client_optimizer.learningrate=1", ["algorithm.client_optimizer", 'mean "learning_rate"']),
        ("algorithm.client_optimizer.learning_rate=-1", ["algorithm.client_optimizer", "learning_rate"]),
        ("algorithm.client_optimizer.learning_rate=fast", ["client_optimizer.learning_rate", "a number"]),
        ("algorithm.server_optimizer={learning_rate=1}", ["algorithm.server_optimizer", "type"]),
        ("algorithm=3", ["algorithm", "table"]),
        ("partition.type=Dirichlet", ["partition", '"alpha" is missing']),
        ("data.lable=sick", ["data", 'mean "label"']),
        ("data.label=sik", ["data", '"sick"']),
        ("data.source=absent.csv", ["data", "absent.csv"]),
        ("data.test=1.5", ["test = 1.5"]),
        ("data.task=quantity", ["task", "classes"]),
        ("model.type=MPL", ["model.type", 'mean "MLP"']),
        ("model.type=net.py:build", ["model.type", "net.py"]),
        ("model.metrics=['acuracy']", ["metrics", 'mean "accuracy"']),
        ("model.class_weight={wel=2}", ["class_weight", 'mean "well"']),
        ("augment=['Filp']", ["augment.0.type", 'mean "Flip"']),
        ("augment=['Share']", ["augment.0", "pool = 1000"]),
        (
            "augment=[{type='Generate', generator={type='ConditionalGAN', step=9}}]",
            ["generator", 'mean "steps"'],
        ),
        ("augment=['Flip']", ["Flip"]),
        ("rounds", ["key=value"]),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(file, command, change, words):
    result = command("run", file, "--set", change)
    assert result.exit_code == 1 and result.stdout == ""
    assert [word for word in words if word not in result.stderr] == [], result.stderr
    assert not (file.parent / "runs").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([], "no [study] table"),
        (["study.arms.plain={}"], "one other arm"),
        ([*ARMS, "study.seed=3"], 'mean "seeds"'),
        ([*ARMS, "study.seeds=[1, 1]"], "no seed twice"),
        ([*ARMS, "study.baseline=plane"], 'mean "plain"'),
        ([*ARMS, "study.metric=f1"], 'no test metric "f1"'),
        ([*ARMS, "study.arms.other.augmnt=[]"], 'mean "augment"'),
        ([*ARMS, "study.arms.other.training.epoch=2"], 'arm "other" under "all": training: there is no key'),
        ([*ARMS, "study.arms.other.training.clients_per_round=9"], "only 4"),
    ],
)
def test_a_mistake_in_any_arm_stops_the_study_before_it_starts(file, command, changes, words):
    result = command("study", file, *(f"--set={change}" for change in changes))
    assert result.exit_code == 1 and words in result.stderr, result.stderr
    assert not (file.parent / "runs").exists()


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(file, charset):
    (file.parent / "données").mkdir()
    (file.parent / "patients.csv").rename(file.parent / "données" / "new.csv")
    text = file.read_text().replace('"patients.csv"', r"'données\new.csv'")
    file.write_bytes(text.replace("\n", "\r\n").encode(charset))
    assert load_experiment(file).train.sizes() == {"all": 200}


def test_no_other_encoding_is_guessed(file):
    file.write_bytes(file.read_text().replace("sick", "Łódź").encode("cp1250"))
    with pytest.raises(fl.FedloomError, match="line 7 is not UTF-8"):
        load_experiment(file)


def test_a_change_to_one_key_keeps_a_bare_type(file):
    for change in ["model.standardize=false"], ["model={standardize=false}"]:
        assert isinstance(load_experiment(file, ["model=CNN", *change]).model.net, CNN)


def test_a_vast_grid_is_refused(file):
    names = (f"[study.{kind}.n{number}]" for kind in ("arms", "conditions") for number in range(101))
    file.write_text("\n".join([file.read_text(), *names]))
    with pytest.raises(fl.FedloomError, match=r"at most 10,000 runs.*10,201"):
        load_study(file)


@pytest.mark.parametrize("path", [r'"C:\Users\me.csv"', r'"data\new.csv"'])
def test_backslashes_in_double_quotes_are_explained(file, path):
    file.write_text(file.read_text().replace('"patients.csv"', path))
    with pytest.raises(fl.FedloomError, match="single quotes"):
        load_experiment(file)


def test_named_code_is_run_and_its_errors_are_named(file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file.parent / "my_rate.py").write_text("FIRST = 0.5")
    (file.parent / "mine.py").write_text(
        "from my_rate import FIRST\ndef rate(round): return FIRST / (1 + round)"
    )
    key = "algorithm.client_optimizer.learning_rate"
    assert load_experiment(file, [f"{key}=mine.py:rate"]).algorithm.client_optimizer.learning_rate(4) == 0.1
    with pytest.raises(fl.FedloomError, match='mean "rate"'):
        load_experiment(file, [f"{key}=mine.py:rat"])
    (file.parent / "mine.py").write_text("1 / 0")
    with pytest.raises(fl.FedloomError, match=r"mine\.py.* ZeroDivisionError"):
        load_experiment(file, [f"{key}=mine.py:rate"])


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ([2, 10], [], ("2", "10")),
        ([-1, 1], [], ("-1", "1")),
        ([2, 10], ["data.task=quantity"], None),
        ([0.5, 1], [], None),
        (range(100, 140), [], None),
    ],
)
def test_numbers_in_the_label_column(file, labels, task, classes):
    y = np.resize(list(labels), 40)
    for name in ("patients.csv", "test.csv"):
        (file.parent / name).write_text(
            "age,sick\n" + "".join(f"{i * 7 % 11},{each}\n" for i, each in enumerate(y))
        )
    experiment = load_experiment(file, [*task, "data.test=test.csv"])
    for part in (experiment.train, experiment.test):
        assert part.classes == classes
        assert part["all"]["y"].tolist() == ([0, 1] * 20 if classes else y.tolist())
        assert part["all"]["y"].dtype.kind == ("i" if classes else "f")
