"""What recurrent and convolutional layers have in common: a state of fixed size stands for their past."""

from ctypes import CDLL
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from burnish.model.mixers.segments import Forest

# Each layer's states [rows, ...] in fp32. A row belongs to a sequence, so a fork is an index.
Carried = dict[nn.Module, Tensor]

# Elsewhere the functions of transformers are called, which use the fused kernels that are installed.
OWN_KERNELS = {"cpu"}


class Step(NamedTuple):
    """A decode step that gives each row of the states one token or none."""

    tokens: Tensor  # [rows] the token of each row. Any will do for one that has none
    is_active: Tensor  # [rows] 1.0 or 0.0
    rows: Tensor  # [tokens] the row of each token


class Mixer(Protocol):
    """One layer's inputs for a flat run of tokens, and the way that it mixes them."""

    def empty(self) -> Tensor:
        """One row of states from before any token, which is all zeros."""

    def over(self, forest: Forest, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens' outputs, and the states at the forest's ends if it has any. Both are differentiable."""

    def step(self, step: Step, states: Tensor, kernels: CDLL | None = None) -> Tensor:
        """The tokens' outputs. The states change in place, and the host reads nothing from the device.

        With `kernels`, no two tokens have the same row.
        """


class Mixing(Protocol):
    """Knows which tokens follow which, in one forward pass."""

    def mix(self, layer: nn.Module, mixer: Mixer) -> Tensor: ...
