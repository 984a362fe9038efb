"""The manual's code runs, page by page, and its links lead somewhere.

A page's blocks run from top to bottom, in an empty folder:

- `python` blocks, in one namespace;
- the `fedloom` commands of `sh` blocks;
- a `toml` block whose first line is `# NAME.toml` is added to that file.

A block that needs the reader's own files or a download is fenced as `python no-run` or `sh no-run`.
"""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fedloom as fl
from fedloom.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These show that their imports choose the right back end. The rest save the seconds that Keras takes to load.
IN_A_NEW_PROCESS = {"README.md": "jax", "tff.md": "tensorflow"}


def blocks_of(page, *languages):
    found = re.findall(r"^```([^\n]*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return [(language, code) for language, code in found if language in languages]


def run_commands(block):
    for line in block.splitlines():
        if line.startswith("fedloom "):
            result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
            print(result.stdout)
            assert result.exit_code == 0, result.output


def add_to_its_file(block):
    if name := re.match(r"# (\w+\.toml)", block):
        with Path(name[1]).open("a", encoding="utf-8") as file:
            file.write(block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(code for _, code in blocks_of(page, "python"))
    assert "Ray(" not in program, "Ray is started only by tests/cluster, which cuts it off from the network."
    if backend := IN_A_NEW_PROCESS.get(page.name):
        program += f"\nimport keras; assert keras.backend.backend() == {backend!r}"
        Path("page.py").write_text(program, encoding="utf-8")
        monkeypatch.delenv("KERAS_BACKEND")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        subprocess.run([sys.executable, "page.py"], check=True)
        return
    names = {"__name__": "__main__"}
    runners = {"python": lambda code: exec(code, names), "sh": run_commands, "toml": add_to_its_file}
    for language, code in blocks_of(page, *runners):
        runners[language](code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_blocks_parse(page):
    for _, code in blocks_of(page, "python no-run"):
        compile(code, page.name, "exec")
    for _, code in blocks_of(page, "toml"):
        tomllib.loads(code)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_to_files_and_headings(page):
    def anchors(file):
        """As a git host makes them."""
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_table_of_methods_has_every_algorithm():
    table = (ROOT / "docs" / "methods.md").read_text("utf-8")
    algorithms = {name for name in fl.algorithms.__all__ if name.islower()} - {"personalize"}
    assert {name for name in algorithms if f"[`{name}`]" not in table} == set()
