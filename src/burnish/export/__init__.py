"""Writes a run's model for other programs to run, so that it is prompted there as it was trained."""
