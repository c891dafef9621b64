"""Synthetic CT from files, and inside MONAI's hosts. Only `transforms` imports MONAI."""
