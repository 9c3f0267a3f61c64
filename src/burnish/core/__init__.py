"""The types that the other parts pass to one another. They import nothing else of ours."""
