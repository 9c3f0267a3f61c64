"""SFT's losses, with a value for each trained token."""

from torch import Tensor


def cross_entropy(logprobs: Tensor) -> Tensor:
    return -logprobs


def dft(logprobs: Tensor) -> Tensor:
    """Dynamic fine-tuning: each token's cross-entropy is weighted by its probability."""
    return -logprobs.detach().exp() * logprobs
