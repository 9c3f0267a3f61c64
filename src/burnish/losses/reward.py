"""A reward model's loss. Each tensor has a value for each pair, and so has the result."""

from torch import Tensor
from torch.nn.functional import softplus


def bradley_terry(chosen: Tensor, rejected: Tensor, center_rewards: float) -> Tensor:
    """Only the difference is taught, so the rewards can drift together unless they are centred."""
    return softplus(rejected - chosen) + center_rewards * (chosen + rejected).square()
