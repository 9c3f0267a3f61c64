"""Models, tokenizers and adapters: from files, from the hub, or already in memory."""
