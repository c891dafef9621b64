import gc
import sys

import pytest

from cbctkit.cli import main


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    """Works outside the checkout, and undoes what a config does to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def cbctkit(monkeypatch, capsys):
    """Runs the command, and returns its exit code and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cbctkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        gc.unfreeze()
        return stop.value.code or 0, capsys.readouterr()

    return run
