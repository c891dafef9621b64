import sys

import pytest

from cbctkit.cli import main


@pytest.fixture
def cbctkit(monkeypatch, capsys, tmp_path):
    """Runs the command in `tmp_path`, and returns its exit code and what it printed."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["cbctkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, capsys.readouterr()

    return run
