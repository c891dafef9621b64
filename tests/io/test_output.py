import errno

import pytest

from cbctkit.errors import InputError
from cbctkit.io import csv_text, output_folder

NAMES = ("volume", "extra", "result.json")


def produce(folder, names, text="new", **options):
    with output_folder(folder, names=NAMES, **options) as staged:
        for name in names:
            (staged / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir()}


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_what_was_there(tmp_path, exists):
    if exists:
        produce(tmp_path / "out", NAMES, "old")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="full"), output_folder(tmp_path / "out", overwrite=True) as staged:
        (staged / "volume").write_text("half")
        raise OSError(errno.ENOSPC, "full")
    assert sorted(tmp_path.rglob("*")) == before
    assert not exists or set(contents(tmp_path / "out").values()) == {"old"}


def test_a_killed_run_shows_no_result_and_the_next_clears_it(tmp_path):
    killed = output_folder(tmp_path / "out")
    (killed.__enter__() / "volume").write_text("half")
    assert not (tmp_path / "out").exists()
    produce(tmp_path / "out", ["volume"])
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_overwrite_replaces_an_earlier_result_and_nothing_else(tmp_path):
    (tmp_path / "notes").write_text("mine")
    produce(tmp_path, NAMES, "old")
    with pytest.raises(InputError, match="--overwrite"):
        produce(tmp_path, ["volume"])
    produce(tmp_path, ["volume", "result.json"], overwrite=True)
    assert contents(tmp_path) == {"notes": "mine", "volume": "new", "result.json": "new"}


def test_an_input_is_never_replaced(tmp_path):
    (tmp_path / "volume").write_text("mine")
    with pytest.raises(InputError, match="replace the input"):
        produce(tmp_path, ["volume"], overwrite=True, inputs=[tmp_path / "volume"])


def test_formulas_stay_text():
    assert [csv_text(cell) for cell in ("=1+1", " @a", "case", -1.5)] == ["'=1+1", "' @a", "case", -1.5]
