"""Cone-beam reconstruction along any trajectory."""
