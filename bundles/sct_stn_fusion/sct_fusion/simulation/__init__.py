"""Pairs of a CBCT and a planning CT with exact truth, simulated from one CT."""

from sct_fusion.simulation.pairs import SimulatedPair, another_day, posed, simulate_pair
from sct_fusion.simulation.scanner import Protocol, draw_protocol, scan_patient

__all__ = ["Protocol", "SimulatedPair", "another_day", "draw_protocol", "posed", "scan_patient", "simulate_pair"]
