"""The manual's Python runs, page by page, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These show that their imports choose the right back end. The rest save the seconds that Keras takes to load.
IN_A_NEW_PROCESS = {"README.md": "jax", "tff.md": "tensorflow"}


def code_of(page):
    """A block that needs the reader's own files or a download is fenced as `python no-run`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = code_of(page)
    assert "Ray(" not in "".join(blocks), (
        "Ray is started only by tests/cluster, which cuts it off from the network."
    )
    if backend := IN_A_NEW_PROCESS.get(page.name):
        blocks.append(f"import keras; assert keras.backend.backend() == {backend!r}")
    Path("page.py").write_text("\n".join(blocks), encoding="utf-8")
    if backend:
        monkeypatch.delenv("KERAS_BACKEND")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        subprocess.run([sys.executable, "page.py"], check=True)
    else:
        runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
