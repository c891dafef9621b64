"""Synthetic CT from a CBCT and a misaligned planning CT."""
