"""Differentiable cone-beam projection."""

from cbctkit.projection.projector import BACKENDS, Projector

__all__ = ["BACKENDS", "Projector"]
