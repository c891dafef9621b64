import math

import pytest

from cbctkit.errors import InputError
from cbctkit.workflows.evaluation import Evaluation


def score(case):
    yield {"case": f"=case {case}", "method": "a", "error": case, "dice": math.nan if case == 1 else 0.5}
    yield {"case": f"=case {case}", "method": "b", "error": -10.0 * case}


def test_tables_and_figures(tmp_path):
    def figures(rows, folder):
        (folder / "count.txt").write_text(str(len(rows)))

    Evaluation(cases=[1, 3], score=score, figures=figures, output_dir=tmp_path).run()
    assert (tmp_path / "cases.csv").read_text("utf-8").splitlines()[::4] == [
        "case,method,error,dice",
        "'=case 3,b,-30.0,",
    ]
    assert (tmp_path / "summary.csv").read_text("utf-8").splitlines()[1:] == ["a,2,2.0,1.0,0.5,0.0", "b,2,-20.0,10.0,,"]
    assert "| a | 2 | 2 ± 1 | 0.5 ± 0 |" in (tmp_path / "summary.md").read_text("utf-8")
    assert (tmp_path / "count.txt").read_text("utf-8") == "4"


def test_earlier_tables_stay_unless_asked(tmp_path):
    Evaluation(cases=[1], score=score, output_dir=tmp_path).run()
    with pytest.raises(InputError, match="already holds"):
        Evaluation(cases=[3], score=score, output_dir=tmp_path).run()
    assert "case 1" in (tmp_path / "cases.csv").read_text("utf-8")
    Evaluation(cases=[3], score=score, output_dir=tmp_path, overwrite=True).run()
    assert "case 3" in (tmp_path / "cases.csv").read_text("utf-8")


def test_no_cases_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no cases"):
        Evaluation(cases=[], score=score, output_dir=tmp_path).run()
