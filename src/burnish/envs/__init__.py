"""Environments: what answers the model between its turns. Nothing here imports torch."""
