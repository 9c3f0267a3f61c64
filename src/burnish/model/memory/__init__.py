"""Making a step fit: budgets, activation checkpointing, sharding and the allocator."""
