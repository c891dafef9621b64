"""One trainer for every network of both bundles."""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import monai.engines
import numpy as np
import torch
from ignite.engine import Events
from monai.data import set_rnd, worker_init_fn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

from cbctkit.errors import InputError
from cbctkit.memory import reusing_memory
from cbctkit.workflows.devices import gathered, has_bfloat16, join_processes, rank, select_device, shard, world_size
from cbctkit.workflows.display import say
from cbctkit.workflows.history import History
from cbctkit.workflows.runs import run_folder
from cbctkit.workflows.schedule import Budget
from cbctkit.workflows.weights import load_weights, read_tensors, write_tensors

Objective = Callable[[Any, Any], torch.Tensor | Mapping[str, torch.Tensor]]
_PRODUCTS = ("checkpoint.pt", "best.pt", "last.pt")


class Trainer(monai.engines.Trainer):
    """Minimises `objective(network, batch)`: a loss, or a dict of scalars that has "loss".

    An epoch is one pass over `dataset`. The global random generators of PyTorch, NumPy and Python are seeded anew
    for each epoch and process, and alike for every validation, so a dataset may draw from them. With `batch_size=None`
    a sample reaches the objective as it is. `optimizer` makes an optimiser from parameters.

    After each epoch the run's folder gets last.pt, best.pt (lowest validation loss) and checkpoint.pt (for `resume`).
    With `ema_decay`, validation, last.pt and best.pt use an exponential moving average of the weights.
    `fixed_shapes` says that steps have only a few shapes, so cuDNN may time its kernels for each.
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        objective: Objective,
        optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer],
        dataset: Any,
        val_dataset: Any = (),
        max_epochs: int,
        max_minutes: float | None = None,
        schedule: str = "cosine",
        batch_size: int | None = 1,
        accumulation: int = 1,
        clip_norm: float = math.inf,
        ema_decay: float | None = None,
        amp: bool = True,
        fixed_shapes: bool = False,
        num_workers: int = 0,
        seed: int = 0,
        weights: str | PathLike[str] | None = None,
        half_weights: bool = False,
        resume: bool = False,
        output_dir: str | PathLike[str] | None = None,
        device: str | torch.device | None = None,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        if not isinstance(max_epochs, int) or max_epochs < 1:
            raise InputError(f"--epochs must be a positive whole number, but is {max_epochs!r}.")
        if len(dataset) == 0:
            raise InputError("There are no cases to train on. Check --dataset_dir.")
        device = select_device(device)
        sampler: DistributedSampler[Any] = DistributedSampler(dataset, world_size(), rank(), seed=seed)
        loader = DataLoader(
            dataset,
            batch_size,
            sampler=sampler,
            num_workers=num_workers,
            worker_init_fn=worker_init_fn,
            persistent_workers=num_workers > 0,
        )
        super().__init__(device, max_epochs, loader, handlers=train_handlers, decollate=False)
        self.val_loader = DataLoader(Subset(val_dataset, shard(val_dataset)), batch_size)
        self.network = (network if weights is None else load_weights(network, weights)).to(device)
        self.average = copy.deepcopy(self.network).requires_grad_(False) if ema_decay else self.network
        self.objective = objective.to(device) if isinstance(objective, nn.Module) else objective
        self.optimizer = optimizer(self.network.parameters())
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.budget = Budget(max_epochs * len(loader), max_minutes, schedule)
        self.accumulation, self.clip_norm, self.ema_decay, self.seed = accumulation, clip_norm, ema_decay, seed
        self.bfloat16, self.fixed_shapes = amp and has_bfloat16(device), fixed_shapes
        self.half_weights, self.resume, self.output_dir = half_weights, resume, output_dir
        self.progress, self.updates, self.best_loss = 0.0, 0, math.inf
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)

    def run(self) -> None:  # type: ignore[override]
        if self.resume and self.output_dir is None:
            raise InputError("--resume needs the --output_dir of the run to continue.")
        resumes = self.resume and Path(str(self.output_dir), "checkpoint.pt").exists()
        join_processes()
        remedy = "continue from its checkpoint.pt with --resume True"
        self.folder = run_folder(self.output_dir, "training", () if resumes else _PRODUCTS, remedy)
        if self.resume and not resumes:
            say(f"No epoch had finished in {self.folder}, so training starts from the beginning.")
        self.budget.start()
        rows = self._restore() if resumes else []
        self._loss: nn.Module = _Loss(self.network, self._scalars)
        if world_size() > 1:
            self._loss = DistributedDataParallel(self._loss, find_unused_parameters=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.history = History(self.folder, rows) if rank() == 0 else None
        if self.progress < 1:
            with reusing_memory():
                super().run()
        if self.history:
            self.history.close()
            print(f"Training is complete. The weights are {self.folder / 'best.pt'} and last.pt.")

    def _start_epoch(self) -> None:
        self._seed_generators(self.data_loader, self.state.epoch)
        self._epoch_scalars: list[dict[str, float]] = []
        self.network.train()
        torch.backends.cudnn.benchmark = self.fixed_shapes

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, float]:
        scalars = self._loss(self.network, batchdata)
        (scalars["loss"] / self.accumulation).backward()
        before, self.progress = self.progress, self.budget.progress(self.state.iteration)
        position = len(self._epoch_scalars) + 1
        if position % self.accumulation == 0 or position == self.state.epoch_length or self.progress >= 1:
            self._update(self.budget.rate_factor(before, self.progress))
        self._epoch_scalars.append({key: value.item() for key, value in scalars.items()})
        if self.history:
            rate = {"learning_rate": self.optimizer.param_groups[0]["lr"]}
            self.history.step(self.state.iteration, self.progress, self._epoch_scalars[-1] | rate)
        if self.progress >= 1:
            self.terminate_epoch()
        return self._epoch_scalars[-1]

    def _scalars(self, network: nn.Module, batch: Any) -> Mapping[str, torch.Tensor]:
        batch = _to_device(batch, self.state.device)
        with torch.autocast(self.state.device.type, torch.bfloat16, enabled=self.bfloat16):
            result = self.objective(network, batch)
        return result if isinstance(result, Mapping) else {"loss": result}

    @torch.no_grad()
    def _update(self, rate_factor: float) -> None:
        """One step of the optimiser, unless the gradient overflowed."""
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * rate_factor
        if nn.utils.clip_grad_norm_(self.network.parameters(), self.clip_norm).isfinite():
            self.optimizer.step()
            self.updates += 1
        self.optimizer.zero_grad()
        if self.ema_decay:
            decay = min(self.ema_decay, max(self.updates - 1, 0) / (self.updates + 9))  # forget the start quickly
            torch._foreach_lerp_(list(self.average.parameters()), list(self.network.parameters()), 1 - decay)
            for averaged, current in zip(self.average.buffers(), self.network.buffers(), strict=True):
                averaged.copy_(current)

    def _finish_epoch(self) -> None:
        torch.backends.cudnn.benchmark = False
        means = _means(gathered(self._epoch_scalars))
        if "loss" not in means:
            raise InputError(f"The loss was never finite in epoch {self.state.epoch}. Lower --learning_rate.")
        means |= {f"val_{key}": value for key, value in self._validate().items()}
        if self.history:
            self.history.epoch(
                {"epoch": self.state.epoch, "step": self.state.iteration, "minutes": self.budget.minutes} | means
            )
            self._save(means.get("val_loss"), self.history.rows)
        if self.progress >= 1:
            self.terminate()

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        self._seed_generators(self.val_loader, epoch=0)
        self.average.eval()
        batches = (self._scalars(self.average, batch) for batch in self.val_loader)
        return _means(gathered([{key: value.item() for key, value in scalars.items()} for scalars in batches]))

    def _seed_generators(self, loader: Any, epoch: int) -> None:
        seed = int(np.random.SeedSequence([self.seed, rank(), epoch]).generate_state(1)[0]) // 2
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        set_rnd(loader.dataset, seed)  # MONAI's transforms keep generators of their own

    def _save(self, val_loss: float | None, rows: list[dict[str, float]]) -> None:
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.average.state_dict().items()}
        if self.half_weights:
            weights |= {name: tensor.half() for name, tensor in weights.items() if tensor.is_floating_point()}
        write_tensors(weights, self.folder / "last.pt")
        if val_loss is None or val_loss < self.best_loss:
            self.best_loss = self.best_loss if val_loss is None else val_loss
            write_tensors(weights, self.folder / "best.pt")
        states = {name: getattr(self, name).state_dict() for name in ("network", "average", "optimizer")}
        counts = {"updates": self.updates, "best_loss": self.best_loss, "history": rows}
        write_tensors(states | counts, self.folder / "checkpoint.pt")

    def _restore(self) -> list[dict[str, float]]:
        """Continue from the last finished epoch, and return the history up to it."""
        checkpoint = read_tensors(self.folder / "checkpoint.pt")
        try:
            for name in ("network", "average", "optimizer"):
                getattr(self, name).load_state_dict(checkpoint[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"The run in {self.folder} trained another network. Resume with its configs.") from error
        self.updates, self.best_loss, last = checkpoint["updates"], checkpoint["best_loss"], checkpoint["history"][-1]
        self.state.epoch, self.state.iteration = last["epoch"], last["epoch"] * self.state.epoch_length
        self.budget.start(last["minutes"])
        self.progress = self.budget.progress(self.state.iteration)
        return checkpoint["history"]


class _Loss(nn.Module):
    """Puts the whole objective inside one `forward`, where DistributedDataParallel can follow it."""

    def __init__(self, network: nn.Module, scalars: Objective) -> None:
        super().__init__()
        self.network, self.forward = network, scalars  # type: ignore[assignment]


def _to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {key: _to_device(value, device) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(_to_device(value, device) for value in batch)
    return batch.to(device) if hasattr(batch, "to") else batch


def _means(batches: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each scalar's finite values."""
    values = defaultdict(list)
    for scalars in batches:
        for key, value in scalars.items():
            if math.isfinite(value):
                values[key].append(value)
    return {key: float(np.mean(series)) for key, series in values.items()}
