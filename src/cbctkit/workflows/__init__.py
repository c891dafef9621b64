"""What both bundles need to train, evaluate and infer. Inference by `jobs` does not import MONAI."""

from cbctkit.workflows.devices import select_device
from cbctkit.workflows.weights import load_weights

__all__ = ["load_weights", "select_device"]
