import threading

import pytest
import torch

from cbctkit.projection import threads


@pytest.fixture(autouse=True, params=["openmp", "pool"])
def two_threads(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_each_piece_is_done_once_and_two_run_together():
    together, done = threading.Barrier(2, timeout=20), []

    def work(start, stop):
        together.wait()
        done.append((start, stop))

    threads.share(work, 10, 3)
    assert sorted(done) == [(0, 3), (3, 6), (6, 9), (9, 10)]


def test_an_interrupt_reaches_the_caller():
    def work(start, stop):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, 10, 3)
