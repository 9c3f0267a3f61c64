"""The built-in `code` reward, and the only place where a model's output is ever run."""
