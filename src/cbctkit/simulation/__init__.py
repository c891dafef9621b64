"""Scans, and objects to scan, made up on the spot."""

from cbctkit.simulation.acquisition import Physics, acquire
from cbctkit.simulation.meshes import MESH_SUFFIXES, mesh_object
from cbctkit.simulation.objects import random_object
from cbctkit.simulation.phantom import torso_phantom
from cbctkit.simulation.scene import fitted_scanner, halved, simulate

__all__ = [
    "MESH_SUFFIXES",
    "Physics",
    "acquire",
    "fitted_scanner",
    "halved",
    "mesh_object",
    "random_object",
    "simulate",
    "torso_phantom",
]
