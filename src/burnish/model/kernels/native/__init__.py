"""Small C kernels for sampling on a CPU, where a decode step is too short for torch's calls to pay."""
