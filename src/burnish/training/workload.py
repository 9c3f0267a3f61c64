"""The most tokens that a run will hold at once, from its settings and its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from burnish.config.methods import GrpoConfig, SupervisedConfig
from burnish.config.schema import Config
from burnish.core.sequences import Replies
from burnish.data.order import Batches
from burnish.data.prompts import Prompt
from burnish.data.rows import Rows
from burnish.data.tally import Reporter
from burnish.model.loading.source import Source
from burnish.model.memory.estimate import Workload
from burnish.model.tree import tree_size
from burnish.training.build import Setup
from burnish.training.inputs import SHOWN_ANSWERS

PROMPT = 256  # tokens, for a prompt that cannot be read, and for each observation of an environment


@dataclass(frozen=True)
class Lengths:
    """The largest among the rows that a run draws, in tokens. A prefix that is shared counts once."""

    prompt: int
    sequence: int
    row: int
    batch: int


def measure_lengths(config: Config, source: Source, rows: Rows, reporter: Reporter) -> Lengths:
    setup, size = Setup(config, source, reporter, rows), config.rows_per_batch
    batches = Batches(rows, setup.encoder, config.seed, config.steps and config.steps * size, reporter)
    drawn = batches.until_all_are_seen(size, config.total_steps(batches.size) // config.updates_per_batch)
    return Lengths(*map(max, zip(*map(_lengths, drawn), strict=True)))


def _lengths(batch: Sequence[Prompt | Replies]) -> tuple[int, int, int, int]:
    if prompts := [len(row.ids) for row in batch if isinstance(row, Prompt)]:
        return max(prompts), max(prompts), max(prompts), sum(prompts)
    groups = [list(chain(*row.replies)) for row in batch if isinstance(row, Replies)]
    sequences = list(chain(*groups))
    return (
        max(sequence.trained[0] for sequence in sequences),
        max(len(sequence.context) for sequence in sequences),
        max(map(tree_size, groups)),
        tree_size(sequences),
    )


def workload(config: Config, found: Lengths | None, held_out: int, context: int | None) -> Workload:
    """Every completion is taken to run to its limit. Without `found`, every row is too."""
    rows, completion = config.rows_per_batch, config.answer_length(context)
    is_8bit = config.optimizer.name == "adamw_8bit"
    if isinstance(config, SupervisedConfig):
        length = min(config.max_length, context or config.max_length)
        row = length * (2 if config.rows == "pairs" else 1)
        found = found or Lengths(min(PROMPT, length), length, row, rows * row)
        return Workload(
            sequence=min(found.sequence, length),
            undivided=min(found.row, row),
            batch=min(found.batch, rows * row),
            prompt=min(found.prompt, length),
            completion=completion,
            groups=0,
            group_size=1,
            questions=held_out if config.rewards else min(held_out, SHOWN_ANSWERS),
            # Without LoRA, DPO scores every pair first.
            has_reference=config.has_labels or (config.rows == "pairs" and bool(config.lora)),
            has_8bit_moments=is_8bit,
        )
    assert isinstance(config, GrpoConfig)
    if not found or config.environment:
        found = Lengths(PROMPT, PROMPT, PROMPT, rows * PROMPT)
    if environment := config.environment:
        limits = (
            found.prompt + completion + PROMPT * (environment.max_turns - 1),
            environment.max_tokens,
            context,
        )
        completion = max(min(filter(None, limits)) - found.prompt, 1)
    return Workload(
        sequence=found.prompt + completion,
        undivided=found.prompt + completion,
        batch=found.batch + rows * config.group_size * completion,
        prompt=found.prompt,
        completion=completion,
        groups=rows,
        group_size=config.group_size,
        questions=held_out,
        has_reference=bool(config.beta),
        has_8bit_moments=is_8bit,
    )
