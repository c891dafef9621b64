import csv
import time
from functools import partial

import pytest
import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.transforms import RandGaussianNoise
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cbctkit.errors import InputError
from cbctkit.workflows.training import Trainer

SLOPES = torch.tensor([1.0, -2.0, 0.5])


class Points:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.randn(3)


def squared_error(network, batch):
    return (network(batch)[..., 0] - batch @ SLOPES).square().mean()


def trainer(folder, **options):
    torch.manual_seed(0)
    defaults = {
        "network": torch.nn.Linear(3, 1, bias=False),
        "objective": squared_error,
        "optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.3),
        "dataset": Points(40),
        "val_dataset": Points(4),
        "max_epochs": 3,
        "amp": False,
        "device": "cpu",
    }
    return Trainer(output_dir=folder, **defaults | options)


def trained(folder, **options):
    trainer(folder, **options).run()
    return torch.load(folder / "last.pt")["weight"][0]


def history(folder, column):
    with (folder / "history.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("options", [{}, {"amp": True, "half_weights": True}, {"ema_decay": 0.9, "batch_size": None}])
def test_it_learns_and_logs(tmp_path, options):
    assert trained(tmp_path, **options).tolist() == pytest.approx(SLOPES.tolist(), abs=0.05)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("val_loss")] == pytest.approx(history(tmp_path, "val_loss"))
    assert len(events.Scalars("loss")) == 120


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    killed = trainer(tmp_path / "killed", ema_decay=0.9)
    killed.add_event_handler(Events.ITERATION_COMPLETED(once=55), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        killed.run()
    resumed = trained(tmp_path / "killed", ema_decay=0.9, resume=True)
    assert torch.equal(resumed, trained(tmp_path / "whole", ema_decay=0.9))
    assert history(tmp_path / "killed", "step") == [40, 80, 120]
    assert torch.equal(resumed, trained(tmp_path / "killed", ema_decay=0.9, resume=True, seed=1))


def test_an_earlier_run_is_never_replaced(tmp_path):
    weights = trained(tmp_path, max_epochs=1)
    with pytest.raises(InputError, match="already holds"):
        trained(tmp_path, seed=1)
    with pytest.raises(InputError, match="another network"):
        trained(tmp_path, resume=True, network=torch.nn.Linear(3, 1))
    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match="already holds"):
        trained(tmp_path, seed=1, resume=True)
    assert torch.equal(torch.load(tmp_path / "last.pt")["weight"][0], weights)


def test_best_is_the_epoch_with_the_lowest_validation_loss(tmp_path):
    run, snapshots = trainer(tmp_path, objective=lambda network, batch: worst_last(network, batch)), []

    def worst_last(network, batch):
        return squared_error(network, batch) + (0 if network.training else [300, 100, 200][run.state.epoch - 1])

    run.add_event_handler(Events.EPOCH_COMPLETED, lambda: snapshots.append(run.network.weight.detach().clone()))
    run.run()
    assert torch.equal(torch.load(tmp_path / "best.pt")["weight"], snapshots[1])
    assert torch.equal(torch.load(tmp_path / "last.pt")["weight"], snapshots[2])


def test_the_schedule_fits_the_time_limit(tmp_path, monkeypatch):
    run, rates = trainer(tmp_path, max_epochs=10**6, max_minutes=1), []
    monkeypatch.setattr(time, "monotonic", lambda: float(run.state.iteration))  # a second for each step
    run.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(run.optimizer.param_groups[0]["lr"]))
    run.run()
    assert history(tmp_path, "step") == [40, 60]
    assert rates[0] < rates[1] == max(rates)
    assert rates[30] == pytest.approx(0.05) and rates[-1] < 1e-4


def test_accumulation_equals_a_larger_batch(tmp_path):
    options = {
        "dataset": list(torch.randn(8, 3)),
        "schedule": "constant",
        "optimizer": partial(torch.optim.SGD, lr=0.1),
    }
    accumulated = trained(tmp_path / "accumulated", accumulation=4, **options)
    torch.testing.assert_close(accumulated, trained(tmp_path / "batched", batch_size=4, **options))


def test_fine_tuning_starts_from_the_given_weights(tmp_path):
    torch.save({"weight": SLOPES[None].half()}, tmp_path / "start.pt")
    trained(tmp_path, weights=tmp_path / "start.pt", max_epochs=1)
    assert history(tmp_path, "loss")[0] < 1e-2


def test_monai_transforms_vary_in_training_but_not_in_validation(tmp_path):
    seen = {True: [], False: []}

    def noting(network, batch):
        seen[network.training].append(batch[0, 0].item())
        return squared_error(network, batch)

    noisy = [Dataset([torch.zeros(3)], RandGaussianNoise(prob=1)) for _ in range(2)]
    trained(tmp_path, objective=noting, dataset=noisy[0], val_dataset=noisy[1])
    assert (len(set(seen[True])), len(set(seen[False]))) == (3, 1)


def test_a_step_that_overflows_is_skipped(tmp_path):
    samples = [*torch.randn(20, 3), torch.full((3,), torch.inf)]
    assert trained(tmp_path / "some", dataset=samples).isfinite().all()
    with pytest.raises(InputError, match="never finite"):
        trained(tmp_path / "all", dataset=samples[-1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epochs": 0}, "--epochs"),
        ({"max_minutes": -1}, "--max_minutes"),
        ({"dataset": []}, "no cases"),
        ({"schedule": "cosin"}, "Unknown schedule"),
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no cuda:99"),
    ],
)
def test_bad_options_leave_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        trained(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
