"""Prompts to trajectories, on the weights that are being trained."""
