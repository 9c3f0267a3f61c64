"""The processes that share a run. This is the case of one; training/cluster.py has that of several."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Ranks:
    """Every rank makes the same calls in the same order, whatever its share of the data."""

    rank, size = 0, 1
    local_rank, local_size = 0, 1  # on this host

    @property
    def is_apart(self) -> bool:
        """Whether this rank is at work of its own, which it may break off without stranding another."""
        return True

    def gather(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives on each rank. If it raises on one, it raises on all. Calls cannot be nested."""
        return [work()]

    def on_main(self, work: Callable[[], T]) -> T:
        """The same for work that the first rank does for all."""
        return cast(T, self.gather(lambda: None if self.rank else work())[0])

    def share(self, count: int, unit: int = 1) -> slice:
        """This rank's part of so many items, in whole units."""
        return slice(*(count // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1)))

    def add_up(self, tensor: "Tensor") -> None:
        """Replace a tensor by its sum over the ranks."""

    def agree_on(self, error: BaseException) -> bool:
        """Whether all ranks raised this at the same call, so that they can still act together."""
        return True


ALONE = Ranks()
