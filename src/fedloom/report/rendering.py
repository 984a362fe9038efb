"""Gather the sections that a folder can fill, and render the page and its figures."""

import base64
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
import matplotlib

from fedloom.errors import DataError, quoted
from fedloom.report.clients import confusion, holdings, samples, spread
from fedloom.report.costs import costs
from fedloom.report.curves import curves
from fedloom.report.finding import finding, results
from fedloom.report.generators import generators
from fedloom.report.joining import joining
from fedloom.report.latex import tables_of
from fedloom.report.page import WIDEST, Section
from fedloom.report.privacy import protection
from fedloom.report.probabilities import probabilities
from fedloom.report.settings import settings
from fedloom.report.subject import Subject, read_subject
from fedloom.results.figure import rendered
from fedloom.results.study import printable

PAGE = "report.html"

_SECTIONS: Sequence[Callable[[Subject], Section | None]] = (
    results,
    joining,
    curves,
    holdings,
    spread,
    confusion,
    probabilities,
    samples,
    generators,
    costs,
    settings,
)
_PRIVATE_SECTIONS: Sequence[Callable[[Subject], Section | None]] = (
    results,
    curves,
    generators,
    costs,
    settings,
)
"""The others show clients' rows, ids or exact counts."""

# In an SVG, text stays text, so the reader's own fonts draw any script. The salt makes the files repeat.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fedloom", "svg.image_inline": True, "text.usetex": False}
_STYLE |= {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def files_of(folder: Path, title: str | None, latex: bool) -> dict[str, bytes]:
    """Each file of the report by name, with the page last."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        try:
            return _contents(read_subject(folder), title, latex)
        except (KeyError, IndexError) as error:
            raise DataError(
                f"A file in {quoted(folder)} is damaged ({error!r}). Restore it from a copy."
            ) from error


def _contents(subject: Subject, title: str | None, latex: bool) -> dict[str, bytes]:
    shown = _PRIVATE_SECTIONS if subject.is_private else _SECTIONS
    sections = [section for make in shown if (section := make(subject))]
    files = {}
    for picture in (picture for section in sections for picture in section.pictures):
        files[f"{picture.name}.png"] = rendered(picture.figure, "png", 160)
        # The layout is settled now, and working it out takes longer than drawing.
        picture.figure.set_layout_engine("none")
        files[f"{picture.name}.svg"] = rendered(picture.figure, "svg", 160)
        if latex:
            files[f"{picture.name}.pdf"] = rendered(picture.figure, "pdf", 300)
    if latex and subject.study:
        files["tables.tex"] = tables_of(subject, subject.study).encode()
    page = _TEMPLATES.get_template("page.html").render(
        title=title or subject.name,
        finding=finding(subject),
        protection=protection(subject),
        sections=sections,
        widest=WIDEST,
        encoded=lambda picture: base64.b64encode(files[f"{picture.name}.svg"]).decode(),
    )
    return files | {PAGE: page.encode()}
