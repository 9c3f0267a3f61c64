"""The model layer: token sequences in, log-probabilities out."""
