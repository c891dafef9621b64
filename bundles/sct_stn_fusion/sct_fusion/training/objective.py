"""The fusion network's loss, on patches from a pool of pairs."""

import numpy as np
import torch

from cbctkit.images import AIR_HU
from cbctkit.workflows.idleness import idleness
from cbctkit.workflows.pool import Draw, Example, Pool
from sct_fusion.network import FusionNetwork
from sct_fusion.training.examples import LAYERS, make_examples

_BLIND_SHARE = 0.1  # of the patches have no planning CT
_INPUTS = 5


class FusionLoss:
    """The weighted absolute error in units of 100 HU; and plain errors in HU, for the log.

    A step sees `patches` patches. Validation sees each pair whole.
    """

    def __init__(
        self, patches: int, workers: int = 0, steps_per_pair: int = 16, patch_shape: tuple[int, ...] = (80, 80, 40)
    ) -> None:
        self.patches, self.patch_shape, self.pool = patches, patch_shape, Pool(steps_per_pair, workers)
        self._validation: dict[int, torch.Tensor] = {}

    def __call__(self, network: FusionNetwork, draw: Draw) -> dict[str, torch.Tensor]:
        device = next(network.parameters()).device
        if not network.training:
            if draw.seed not in self._validation:
                self._validation[draw.seed] = make_examples(draw)[0].layers
            layers = self._validation[draw.seed].to(device).float()
            return _scores(network.predict(layers[:_INPUTS])[0][None], layers[None])
        self.pool.refresh(make_examples, draw, device)
        batch = self.batch()
        with idleness(network) as idle_losses:
            scores = _scores(network(batch[:, :_INPUTS])[:, 0], batch)
        return scores | {"loss": scores["loss"] + sum(idle_losses), "pairs": torch.tensor(self.pool.draws)}

    def batch(self) -> torch.Tensor:
        """(patches, `LAYERS`, i, j, k). Beyond a pair's own box there is only air."""
        examples = self.pool.examples
        batch = torch.zeros(self.patches, len(LAYERS), *self.patch_shape, device=examples[0].layers.device)
        batch[:, :3] = AIR_HU
        for slot in batch:
            patch = self._patch(examples[np.random.randint(len(examples))])
            slot[tuple(map(slice, patch.shape))] = patch
            if np.random.rand() < _BLIND_SHARE:
                layer = dict(zip(LAYERS, slot, strict=True))
                layer["corrected"].copy_(layer["blind"])
                layer["ct"].fill_(AIR_HU)
                layer["has_ct"].zero_()
                layer["weight"].clamp_(max=1)
        return batch

    def _patch(self, example: Example) -> torch.Tensor:
        center = example.notes[np.random.randint(len(example.notes))] + np.random.randint(-16, 17, 3)
        return example.patch(center - np.floor_divide(self.patch_shape, 2), self.patch_shape)


def _scores(hu: torch.Tensor, batch: torch.Tensor) -> dict[str, torch.Tensor]:
    layer = dict(zip(LAYERS, batch.unbind(dim=1), strict=True))
    truth, weight = layer["truth"], layer["weight"]
    error = (torch.where(truth < AIR_HU + 5, hu.clamp(min=AIR_HU), hu) - truth).abs()
    body, changed = (weight > 0) & (truth > -900), weight > 1
    return {
        "loss": (weight * error).mean() / 100,
        "mae": (error.detach() * body).sum() / body.sum(),
        "mae_changed": (error.detach() * changed).sum() / changed.sum(),
        "mae_corrected_cbct": ((layer["corrected"] - truth).abs() * body).sum() / body.sum(),
    }
