"""`fedloom run`, `study`, `report` and `export`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom as fl
from fedloom.errors import SettingError, quoted

_SOME_RUNS_FAILED = 3
_MOST_CLIENTS_SHOWN = 20

File = Annotated[
    Path, typer.Argument(metavar="FILE", help="An experiment file. Python code that it names is run.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a key of the file, as in training.batch_size=64."
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The results' folder; by default, in runs/ beside the file."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def run(file: File, changes: Changes = None, out: Out = None, as_json: AsJson = False) -> None:
    """Train what an experiment file describes, or go on from where it stopped."""
    # What the user's own code prints is not the result.
    with redirect_stdout(sys.stderr):
        outcome = fl.experiments.load_experiment(file, changes or ()).run(out or _folder(file), progress=True)
    typer.echo(_json(asdict(outcome)) if as_json else _summary(outcome))


def study(
    file: File,
    changes: Changes = None,
    out: Out = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many runs go side by side; by default, study.workers or 1."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare arms over conditions and seeds. Finished runs are skipped. Exit code 3 means that some failed."""
    with redirect_stdout(sys.stderr):
        loaded = fl.experiments.load_study(file, changes or ())
        loaded = loaded if workers is None else replace(loaded, workers=workers)
        result = loaded.run(out or _folder(file, "-study"), progress=True)
    if as_json:
        more = {
            "gains": list(map(asdict, result.gains)),
            "choices": list(map(asdict, result.choices.values())),
            "devices": result.devices,
            "notes": result.notes(),
        }
        typer.echo(_json(asdict(result) | more))
    else:
        typer.echo(f"{result}\n\nDevice: {', '.join(result.devices) or 'none'}.")
        typer.echo(f"The table is gains.csv and the figure gain.png, in {quoted(result.folder)}.")
    if result.failed:
        raise typer.Exit(_SOME_RUNS_FAILED)


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A study's, an experiment's or a run's folder, finished or not."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write to; by default, report inside DIR."),
    ] = None,
    title: Annotated[str | None, typer.Option(help="The page's name; by default, the folder's.")] = None,
    latex: Annotated[
        bool, typer.Option("--latex", help="Also write a study's tables as LaTeX, and the figures as PDF.")
    ] = False,
) -> None:
    """Write one HTML page of the results, which needs no other file, and its figures as PNG and SVG."""
    page = fl.experiments.write_report(folder, out, title=title, latex=latex)
    kinds = "PNG, SVG and PDF" if latex else "PNG and SVG"
    typer.echo(f"The report is {quoted(page)}. Its figures are beside it, as {kinds}.")
    if latex:
        has_tables = (tables := page.with_name("tables.tex")).is_file()
        typer.echo(
            f"The tables are {quoted(tables)}." if has_tables else "Only a study has tables for LaTeX."
        )


def export(
    source: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A finished run's folder, or the experiment file that made it."),
    ],
    to: Annotated[Path, typer.Argument(metavar="TO", help="A folder for the model.")],
    changes: Changes = None,
    out: Out = None,
) -> None:
    """Write the trained model with its classes' names, column coding and scaling. It reads the data again."""
    from fedloom.experiments.file.loading import load_experiment, load_recorded

    if not source.expanduser().is_dir():
        load_experiment(source, changes or ()).export(out or _folder(source), to)
    elif changes or out:
        raise SettingError("--set and --out go with an experiment file. A run's folder has its own settings.")
    else:
        load_recorded(fl.experiments.read_outcome(source)).export(source, to)
    typer.echo(
        f"Saved the model in {quoted(to)}. To score a table or a folder of images:\n\n"
        f"  fedloom predict {quoted(to)} new.csv --out scored.csv\n\n"
        f"In Python: fedloom.experiments.Predictor({quoted(to)}).predict(new_rows)"
    )


def _folder(file: Path, suffix: str = "") -> Path:
    return file.expanduser().parent / "runs" / f"{file.stem}{suffix}"


def _json(value: dict[str, Any]) -> str:
    return json.dumps(value, allow_nan=False, default=str)


def _summary(outcome: "fl.experiments.Outcome") -> str:
    from fedloom.results.outcome import OVERLAPS, scoring_notes

    data = outcome.data
    target = "a quantity" if outcome.classes is None else f"{len(outcome.classes):,} classes"
    target = "several labels" if outcome.classes is None and "f1_macro" in outcome.test else target
    clients = f"{data['clients']:,} client{'s' * (data['clients'] != 1)}"
    lines = [f"Trained on {data['rows']:,} rows of {clients}, to predict {target}. Device: {outcome.device}."]
    for name, metrics in ("Validation", outcome.validation), ("Test", outcome.test):
        if metrics:
            numbers = ", ".join(
                f"{key} {'undefined' if value is None else format(value, '.4g')}"
                for key, value in metrics.items()
                if key != "examples" and not isinstance(value, list)
            )
            when = f"round {outcome.best_round}, the best" if outcome.best_round else "the last round"
            when = "calibration" if outcome.calibration else when
            lines.append(f"{name}, on {metrics['examples']:,} rows after {when}: {numbers}")
    if outcome.threshold and outcome.classes:
        lines.append(
            f"It predicts {quoted(outcome.classes[1])} from a probability of {outcome.threshold['value']:.4g}."
        )
    lines += _baselines(outcome)
    if "time" in outcome.costs:
        lines.append(f"It took {outcome.costs['time']:,.6g} simulated seconds.")
    units = {"": "Epsilon", "row_": "Epsilon for one row", "generator_": "The generator's own epsilon"}
    for prefix, name in units.items():
        epsilon, delta, guarantee = (
            outcome.costs.get(prefix + key) for key in ("epsilon", "delta", "guarantee")
        )
        if epsilon is not None:
            caveat = "" if guarantee == "real" else ", simulated: the noise came from a seed"
            lines.append(f"{name} is {epsilon:.4g}{f' at delta {delta:g}' if delta else ''}{caveat}.")
        elif guarantee == "none":
            lines.append(f"{name} is unbounded.")
    for place, words in OVERLAPS.items():
        if outcome.overlap[place]:
            lines.append(f"{outcome.overlap[place]:,} of the test rows also appear {words}.")
    return "\n".join([*lines, *scoring_notes([outcome]), f"The run is in {quoted(outcome.folder)}."])


def _baselines(outcome: "fl.experiments.Outcome") -> list[str]:
    from fedloom.results.gains import direction
    from fedloom.results.joining import KINDS, comparisons

    def said(values: dict[str, Any]) -> str:
        numbers = ("undefined" if each is None else format(each, ".4g") for each in values.values())
        return ", ".join(
            f"{KINDS[kind].lower()} {number}" for kind, number in zip(values, numbers, strict=True)
        )

    if not outcome.baselines:
        return []
    pooled = outcome.baselines["pooled"]
    metric = next((name for name in pooled["federated"] if not name.endswith("loss")), "loss")
    cut = ", at a threshold of 0.5" if outcome.threshold and "auc" not in metric else ""
    lines = [f"Test {metric}{cut}: {said({kind: pooled[kind][metric] for kind in KINDS if kind in pooled})}."]
    found = comparisons(outcome, metric) if "local" in pooled else []
    return lines + [
        f"  {quoted(each.client)}, on {each.rows:,} rows: {said(each.values)}. "
        f"Gains by joining: {each.answer(direction(metric))}."
        for each in (found if len(found) <= _MOST_CLIENTS_SHOWN else ())
    ]
