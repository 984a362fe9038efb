"""The public surface as two texts: a snapshot of its signatures, and the manual's reference page."""

import re
from collections.abc import Iterator
from pathlib import Path

from scripts.api.surface import Entry, commands, surface

ROOT = Path(__file__).parents[2]
COMMAND = "python -m scripts.api"

_PREFACE = f"""# API reference

**What is on this page is public.** A program that uses only this keeps working in later releases. The changelog lists
the rare exceptions, each with its upgrade step. Everything else is internal and may change, even if it has no
underscore: other modules, such as `fedloom.data` and `fedloom.simulation`, and other members of these classes.

A class that is shown without arguments is an interface to subclass, or one that fedloom makes and hands to you. A name
after a colon is its base class, whose members it has too. A settings class keeps each argument as an attribute.
The wording of messages and printed tables is not fixed; for a program to read, `run` and `study` have `--json`.

The manual writes `fl` for `import fedloom as fl`, and `fl.__version__` is the release. `{COMMAND}` makes
this page from the docstrings.
"""


def texts() -> dict[Path, str]:
    """Each file, and what it should hold."""
    modules, command_line = surface(), commands()
    sections = [(module.__name__, module.__doc__, entries) for module, entries in modules.items()]
    sections.append(("Commands", "Each also takes `--help`.", command_line))

    snapshot = [f"# What is public, and so kept for good. `{COMMAND}` makes this file."]
    page = [_PREFACE, " · ".join(f"[{name}](#{name.replace('.', '').lower()})" for name, _, _ in sections)]
    for name, doc, entries in sections:
        snapshot += ["", f"[{name}]", *(line for entry in entries for line in _signatures(entry))]
        page += [
            "",
            f"## {name}",
            "",
            doc.strip(),
            *(line for entry in entries for line in _described(entry)),
        ]
    return {
        ROOT / "tests" / "api.txt": "\n".join(snapshot) + "\n",
        ROOT / "docs" / "api.md": "\n".join(page) + "\n",
    }


def _signatures(entry: Entry) -> Iterator[str]:
    yield entry.name + entry.signature
    for member in entry.members:
        if not _is_argument(member, entry):
            yield f"    {member.name}{member.signature}"
    yield from (f"    {name}" for name in _items(entry.doc, "Attributes"))


def _described(entry: Entry) -> Iterator[str]:
    yield from ("", f"### `{entry.name}`", "")
    if entry.signature and not entry.signature.startswith(" = fedloom"):
        yield from (f"`{entry.name}{entry.signature}`", "")
    yield _markdown(entry.doc)
    members = [each for each in entry.members if each.doc or not _is_argument(each, entry)]
    if members:
        yield ""
    for member in members:
        text = _markdown(member.doc).replace("\n\n", "\n").replace("\n", "\n  ")
        dot = "" if entry.name.startswith("fedloom") else "."
        yield f"- `{dot}{member.name}{member.signature}`" + f": {text}" * bool(text)


def _is_argument(member: Entry, owner: Entry) -> bool:
    return member.is_field and owner.signature.startswith("(")


def _items(doc: str, heading: str) -> list[str]:
    section = re.search(rf"^{heading}:\n((?: .*\n?)+)", doc, re.M)
    return re.findall(r"^    (\w+):", section[1], re.M) if section else []


def _markdown(doc: str) -> str:
    """`Args:` and `Attributes:` become lists, and a doctest becomes a block of code."""

    def listed(section: re.Match[str]) -> str:
        items = re.sub(r"\n {5,}", " ", section[2])
        return re.sub(r"^    (\w+):", rf"- `{'.' * (section[1] == 'Attributes')}\1`:", items, flags=re.M)

    doc = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", doc, flags=re.M)
    return re.sub(r"^(Args|Attributes):\n((?: .*\n?)+)", listed, doc, flags=re.M)
