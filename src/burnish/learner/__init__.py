"""Token sequences and a loss in, a gradient and an optimizer step out."""
