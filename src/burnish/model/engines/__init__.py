"""Two ways to run a model, fast and plain, and the probe that chooses between them."""
