import numpy as np
import pytest

import fedloom as fl
from tests.formats.writers import assert_same

pytestmark = pytest.mark.slow


def test_it_runs_with_no_arguments(run_example):
    output = run_example("save_cohorts.py")
    assert "first: 1,000 writers" in output
    assert "second: 1,000 writers" in output


def test_the_cohorts_of_the_users_source_are_distinct_and_exact(run_example, tmp_path):
    writers = fl.from_clients({f"w{n}": {"pixels": np.full((n, 2), n, np.uint8)} for n in range(9)})
    writers.save(tmp_path / "mine")
    output = run_example("save_cohorts.py", "--source", tmp_path / "mine", "--out", tmp_path)
    first, second = fl.load(tmp_path / "first"), fl.load(tmp_path / "second")
    assert len({*first, *second}) == 8
    for cohort in (first, second):
        assert_same(cohort, writers.select(cohort))
        assert f"uint8 ({sum(int(key[1]) for key in cohort)}, 2)" in output
