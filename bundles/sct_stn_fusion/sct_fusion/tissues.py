"""Regions of a CT, as boolean masks (i, j, k). The last array axis is the patient's long axis."""

import numpy as np
import torch
from scipy import ndimage

from cbctkit.images import Volume
from sct_fusion.filters import grown, shrunk, spanned

GAS_BELOW_HU = -500.0
CLASSES_HU = {"lung and gas": (-2000, -500), "fat": (-150, -30), "soft tissue": (-30, 150), "bone": (200, 2000)}
_LUNG_ML = 150.0


def body_mask(ct: Volume) -> torch.Tensor:
    """The patient with lungs and gas, but without thin things such as the couch."""
    solid = ct.data > GAS_BELOW_HU
    reach = np.append(np.ceil(3.5 / ct.grid.spacing_mm[:2]), 0)
    labels, sizes = _components(grown(shrunk(solid, reach), reach))
    core = torch.from_numpy((sizes > 0.05 * sizes.max())[labels]).to(solid.device)
    body = (grown(core, reach) & solid).cpu().numpy()
    in_plane = ndimage.generate_binary_structure(3, 1) & (np.arange(3) == 1)
    hollows, count = ndimage.label(~body, in_plane)
    enclosed = np.ones(count + 1, bool)
    enclosed[hollows[[0, -1]]] = enclosed[hollows[:, [0, -1]]] = False
    # A lung is open to the outside where the scan cuts the chest wall; unlike air, it is not empty.
    lung = grown(shrunk(ct.data > -960, reach), reach) & spanned(core, (0, 1))
    return torch.from_numpy(body | enclosed[hollows]).to(solid.device) | lung


def lung_mask(ct: Volume, body: torch.Tensor) -> torch.Tensor:
    """Large hollows in `body` that are not empty throughout, as gas is."""
    labels, sizes = _components(body & (ct.data < GAS_BELOW_HU))
    empty = np.bincount(labels[(ct.data < -950).cpu().numpy()], minlength=len(sizes))
    lung = (sizes * ct.grid.spacing_mm.prod() > 1000 * _LUNG_ML) & (empty < 0.3 * sizes)
    return torch.from_numpy(lung[labels]).to(body.device)


def _components(mask: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A label for each voxel, and each label's voxel count; the background counts as 0."""
    labels, _ = ndimage.label(mask.cpu().numpy())
    return labels, np.bincount(labels[labels > 0], minlength=1)
