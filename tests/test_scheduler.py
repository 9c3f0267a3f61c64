"""The scheduler and the page table, which need no model: a branch is just the tokens that it has read."""

import random

import pytest

from burnish.core.rollouts import Request, Sampling
from burnish.model.mixers.pages import PAGE, PageTable
from burnish.rollout.scheduler import Drawn, Limits, Scheduler

STOP, SYSTEM = 0, tuple(range(100, 150))


def run(requests, limits, lengths):
    """Each turn of a row has its length. Returns the trajectories, and each step's rows and new tokens."""
    scheduler, steps = Scheduler(requests, Sampling(99, frozenset([STOP])), 0, limits), []

    def draw(texts, read):
        tokens = []
        for row, branch in scheduler.live.items():
            own = scheduler.trajectories[row]
            assert texts[branch] == own.sequence.ids + own.observations.get(len(own.tokens), ())
            tokens.append(row + 1 if (len(own.tokens) + 1) % lengths[row] else STOP)
        steps.append((sorted(scheduler.live), sum(map(len, read))))
        scheduler.append(Drawn(token, 0.0, 0.0, []) for token in tokens)

    while texts := scheduler.begin():
        draw(texts, [])
        while step := scheduler.step():
            texts = [texts[parent] + new for parent, new in zip(*step, strict=True)]
            draw(texts, step[1])
    return scheduler.trajectories, steps


def asked(prompts, group=1, **options):
    return [Request((*SYSTEM, *[200 + n] * 10), **options) for n in range(prompts) for _ in range(group)]


def test_a_row_that_ends_is_replaced_at_once_and_the_system_prompt_is_not_read_again():
    _, steps = run(asked(4), Limits(2, 999, 999, refill=0), [5, 1, 2, 1])
    assert steps == [([0, 1], 0), ([0, 2], 11), ([0, 2], 2), ([0, 3], 11), ([0], 1)]


def test_so_it_is_when_the_prompts_share_nothing():
    _, steps = run([Request((200 + n,) * 10) for n in range(4)], Limits(2, 999, 999, refill=0), [5, 1, 2, 1])
    assert steps == [([0, 1], 0), ([0, 2], 11), ([0, 2], 2), ([0, 3], 11), ([0], 1)]


def test_without_pages_batches_take_turns_and_each_prompt_counts_whole():
    _, steps = run(asked(4, group=2), Limits(64, 120, 120, siblings=8), [1, 1, 1, 2] * 2)
    assert [rows for rows, _ in steps] == [[0, 1, 2, 3], [3], [4, 5, 6, 7], [7]]


@pytest.mark.parametrize("seed", range(30))
def test_every_request_ends_once_within_the_limits(seed):
    rng, ended = random.Random(seed), []
    requests = asked(rng.randint(0, 9), rng.randint(1, 7), on_end=ended.append)
    limits = Limits(rng.randint(1, 12), rng.randint(1, 40), rng.randint(1, 40), rng.choice([0, 0.25, 1]))
    lengths = [rng.randint(1, 9) for _ in requests]
    trajectories, steps = run(requests, limits, lengths)
    assert [len(each.tokens) for each in trajectories] == lengths
    assert sorted(map(id, ended)) == sorted(map(id, trajectories))
    for rows, _ in steps:
        assert len(rows) <= limits.rows
        assert 10 * len({requests[row].prompt for row in rows}) <= max(limits.held_tokens, 10)


class ThreeTurns:
    def __init__(self, is_answered=lambda: True):
        self.is_answered, self.turns = is_answered, 0

    def answer(self, trajectory):
        self.turns += 1

    def observation(self):
        return (7, 7) if self.turns < 3 else None


@pytest.mark.parametrize(
    ("is_eager", "expected"), [(True, [[0, 1], [1], [1], [0], [0]]), (False, [[0, 1]] * 3)]
)
def test_an_episode_that_waits_holds_up_no_other_unless_batches_must_repeat(is_eager, expected):
    quick = ThreeTurns()
    requests = [Request(SYSTEM, dialogue=each) for each in (ThreeTurns(lambda: quick.turns == 3), quick)]
    trajectories, steps = run(requests, Limits(2, 99, 99, is_eager=is_eager), [1, 1])
    assert [rows for rows, _ in steps] == expected
    assert all(each.finished and each.observations == {1: (7, 7), 2: (7, 7)} for each in trajectories)


def test_pages_hold_each_branchs_own_tokens_and_never_outnumber_the_most_in_use():
    rng, start = random.Random(0), list(range(4 * PAGE))
    texts = [[*start, 100 + n] for n in range(8)]
    table = PageTable(texts)
    pages, most = dict(enumerate(table.nodes)), table.size
    assert most == 4 + 8
    for _ in range(200):
        parents = rng.choices(range(len(texts)), k=rng.randint(1, 6))
        runs = [rng.choices(range(999), k=rng.choice([0, 1, 1, 20])) for _ in parents]
        for source, copy in table.extend(parents, list(map(len, runs))):
            pages[copy] = list(pages[source])
        texts = [texts[parent] + new for parent, new in zip(parents, runs, strict=True)]
        for own, text, new in zip(table.branches, texts, runs, strict=True):
            for place in range(len(text) - len(new), len(text)):
                pages.setdefault(own[place // PAGE], [None] * PAGE)[place % PAGE] = text[place]
        for own, text in zip(table.branches, texts, strict=True):
            assert [token for page in own for token in pages[page]][: len(text)] == text
        most = max(most, len({page for own in table.branches for page in own}))
        assert table.size == most
