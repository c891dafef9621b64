"""Training as in section 2.2."""

from functools import partial
from typing import Any

import torch

from cbctkit.errors import InputError
from cbctkit.workflows import select_device
from cbctkit.workflows.training import Trainer
from sct_fusion.paper.losses import PaperLoss
from sct_fusion.paper.protocol import Protocol, Samples


def make_trainer(
    network: torch.nn.Module,
    protocol: Protocol,
    loss: PaperLoss,
    *,
    learning_rate: float,
    repeats: int = 1,
    device: str | None = None,
    num_workers: int = 0,
    **options: Any,
) -> Trainer:
    """Adam with a weight decay of 1e-5. An epoch visits each case `repeats` times; `options` go to `Trainer`."""
    if protocol.dataset_dir is None:
        print("No --dataset_dir was given, so the built-in phantoms are used.")
    simulating_on = "cpu" if num_workers else select_device(device)
    return Trainer(
        network=network,
        objective=loss,
        optimizer=partial(torch.optim.Adam, lr=learning_rate, weight_decay=1e-5, fused=True),
        dataset=Samples(protocol, protocol.subjects("training") * repeats, True, simulating_on),
        val_dataset=Samples(protocol, protocol.subjects("validation"), False, simulating_on),
        seed=protocol.seed,
        device=device,
        num_workers=num_workers,
        **options,
    )


def nothing_to_train() -> None:
    raise InputError("The variant ct_only has no weights to train. Run its evaluation or inference.")
