"""Training as in section 2: Adam, batches of 4, mean squared error."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from cbctkit.geometry import Grid
from cbctkit.workflows import select_device
from cbctkit.workflows.training import Trainer
from trajectory_recon.paper.protocol import MATERIAL_PER_MM, Protocol, Samples


def stage_errors(network: torch.nn.Module, batch: Mapping[str, torch.Tensor], *, grid: Grid) -> dict[str, torch.Tensor]:
    """The MSE of each stage, and their sum as the loss."""
    stages = network(batch["projections"], batch["vectors"], grid)
    errors = {stage: F.mse_loss(volume, batch["truth"]) / MATERIAL_PER_MM**2 for stage, volume in stages.items()}
    return {"loss": torch.stack(list(errors.values())).sum(), **errors}


def make_trainer(
    network: torch.nn.Module,
    protocol: Protocol,
    *,
    learning_rate: float,
    objects_per_epoch: int,
    device: str | None = None,
    num_workers: int = 0,
    **options: Any,
) -> Trainer:
    """`options` go to `Trainer`."""
    if protocol.dataset_dir is None:
        print("No --dataset_dir was given, so built-in procedural objects are used.")
    simulating_on = "cpu" if num_workers else select_device(device)
    return Trainer(
        network=network,
        objective=partial(stage_errors, grid=protocol.grid),
        optimizer=partial(torch.optim.Adam, lr=learning_rate, fused=True),
        dataset=Samples(protocol, protocol.sources("training"), objects_per_epoch, simulating_on),
        val_dataset=Samples(protocol, protocol.sources("validation"), None, simulating_on),
        seed=protocol.seed,
        device=device,
        num_workers=num_workers,
        **options,
    )
