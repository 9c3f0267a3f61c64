"""Completions to scores. Nothing here imports torch."""
