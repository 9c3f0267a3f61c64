"""What each method does in a step: get token sequences, and turn their log-probabilities into a loss."""
