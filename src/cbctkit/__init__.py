"""Cone-beam CT reconstruction for any trajectory, and synthetic CT."""

__version__ = "0.1.0"
