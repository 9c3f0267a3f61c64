"""What is done with a trained run: compare it with its start, export it, talk to it."""
