"""SFT's loss, with a value for each trained token."""

from torch import Tensor


def cross_entropy(logprobs: Tensor) -> Tensor:
    return -logprobs
