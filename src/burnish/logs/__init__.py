"""What a run writes and shows. Nothing here imports torch."""
