"""The layers that mix tokens, which Burnish supplies: over a packed tree, and over a cache."""
