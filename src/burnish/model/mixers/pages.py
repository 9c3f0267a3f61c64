"""Which pages of a KV cache each branch has. It holds no tensors.

Full pages are shared by all the branches that begin with their tokens, so a system prompt is held and read
once. A page that is still filling belongs to one branch, and a fork copies it. A page is used again once
its last branch has ended, so there are never more than were needed at one time.
"""

from collections.abc import Sequence

PAGE = 16  # tokens


class PageTable:
    def __init__(self, paths: Sequence[Sequence[int]]) -> None:
        """One branch for each path of a tree, which is a list of its nodes."""
        self.lengths = list(map(len, paths))
        self.branches: list[list[int]] = []
        self.nodes: list[list[int]] = []  # with which each of the first pages begins, repeating its last
        self._users: list[int] = []
        self._free: list[int] = []
        known: dict[tuple[int, int], int] = {}  # by a page's last node, and its sole owner
        for branch, path in enumerate(paths):
            self.branches.append([])
            for run in (path[start : start + PAGE] for start in range(0, len(path), PAGE)):
                page = known.setdefault((run[-1], -1 if len(run) == PAGE else branch), len(known))
                if page == self.size:
                    self.nodes.append([*run, *[run[-1]] * (PAGE - len(run))])
                    self._users.append(0)
                self._users[page] += 1
                self.branches[-1].append(page)

    @property
    def size(self) -> int:
        """The pages that the cache must have."""
        return len(self._users)

    def extend(self, parents: Sequence[int], counts: Sequence[int]) -> list[tuple[int, int]]:
        """Replace the branches by a child of each of `parents`, which may repeat or leave some out.

        Each child gains its count of tokens. Returns the pages to copy first, as from and to.
        """
        for ended in sorted({*range(len(self.branches))} - {*parents}):
            for page in self.branches[ended]:
                self._users[page] -= 1
                self._free += [page] * (not self._users[page])
        branches, copies, continued = [], [], set()
        for parent in parents:
            pages, (full, filling) = self.branches[parent], divmod(self.lengths[parent], PAGE)
            if parent in continued:
                for page in pages[:full]:
                    self._users[page] += 1
                copies += [(pages[-1], self._new())] if filling else []
                pages = pages[:full] + ([copies[-1][1]] if filling else [])
            continued.add(parent)
            branches.append(pages)
        self.lengths = [self.lengths[parent] + count for parent, count in zip(parents, counts, strict=True)]
        for pages, length in zip(branches, self.lengths, strict=True):
            while len(pages) * PAGE < length:
                pages.append(self._new())
        self.branches = branches
        return copies

    def _new(self) -> int:
        if not self._free:
            self._free.append(self.size)
            self._users.append(0)
        self._users[self._free[-1]] = 1
        return self._free.pop()
