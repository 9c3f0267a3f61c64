"""Prompts to completions, on the weights that are being trained."""
