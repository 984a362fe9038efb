"""`make quick` runs the files in quick.txt, less their slow tests."""

from pathlib import Path

TESTS = Path(__file__).parent


def test_the_list_has_a_file_from_every_folder():
    listed = [TESTS.parent / line for line in (TESTS / "quick.txt").read_text("utf-8").split()]
    assert [file for file in listed if not file.is_file()] == []
    folders = {file.parent.name for file in TESTS.glob("*/test_*.py")}
    assert folders - {file.parent.name for file in listed} == {"examples"}
