"""Kernels for a GPU, in Triton. Import these modules only once Triton is known to be there."""
