"""What a run says before its first step: the model, a row as the model sees it, and what bodes ill."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from burnish.config.schema import Config
from burnish.core.sequences import Replies, TokenSequence
from burnish.data.order import Batches
from burnish.data.tally import Reporter
from burnish.data.template import Template
from burnish.errors import counted, shortened
from burnish.logs.run_folder import START
from burnish.model.loading.quantization import Quantization
from burnish.model.policy import Policy

_ROWS_TRIED = 16


def introduce(
    config: Config,
    steps: int,
    policy: Policy,
    template: Template,
    batches: Batches[Any],
    reporter: Reporter,
    shows_row: bool = True,
) -> None:
    lora = config.lora
    ranks, spread = policy.ranks.size, "sharded over" if policy.is_sharded else "replicated on"
    spread = f", {spread} {ranks} ranks" * (ranks > 1)
    trained = sum(parameter.numel() for parameter in policy.weights.parameters.values())
    base = f" on {quantization.kind}" if (quantization := Quantization.of(policy.model.config)) else ""
    is_copy = Path(config.model) == Path(config.output, START) and policy.model.name_or_path
    named = config.model_copy(update={"model": policy.model.name_or_path}) if is_copy else config
    reporter.note(
        f"{named.title}: {'LoRA' if lora else 'all weights'}{base}, {trained:,} parameters, "
        f"{policy.facts()['dtype']} on {policy.device}{spread}.",
        "bold",
    )
    row, one = batches.first, ""
    shown = row.replies[0][-1] if isinstance(row, Replies) else TokenSequence(row.ids, ())
    if shown.ids and shows_row:  # an episode has no prompt until it has begun
        one = f" One, as the model sees it: {shortened(marked(template, shown), 320)!r}"
    reporter.note(f"{counted(batches.size, 'row')}.{one}", "dim")
    for line in batches.describe(steps // config.updates_per_batch * config.rows_per_batch):
        reporter.note(line)
    if not config.writes_text:
        return
    if not template.stops:
        reporter.warn("The model has no stop token, so every completion will run to max_new_tokens.")
    may_not_stop = isinstance(row, Replies) and lora and not lora.tokens
    if may_not_stop and (token := _unlearned_stop(policy, template, batches.take(0, _ROWS_TRIED))):
        reporter.warn(
            f"The model all but never ends a reply with {token}, and LoRA leaves that token's own weights "
            f"as they are, so it may not learn to stop. To train them, set 'lora.tokens=[\"{token}\"]'."
        )


def marked(template: Template, sequence: TokenSequence) -> str:
    """With the tokens that carry loss in double brackets."""
    ids, decode = sequence.ids, template.tokenizer.decode
    runs = groupby(range(len(ids)), set(sequence.trained).__contains__)
    return "".join(("[[{}]]" if on else "{}").format(decode([ids[p] for p in run])) for on, run in runs)


@torch.no_grad()
def _unlearned_stop(policy: Policy, template: Template, rows: Sequence[Replies]) -> str | None:
    """The token that ends these replies, if the model gives it no more than chance: it was never trained."""
    ends = {each.ids: each for row in rows for each in row.replies[0] if each.ids[-1] in template.stops}
    shortest = sorted(ends.values(), key=lambda sequence: len(sequence.ids))[:3]
    scores = [
        policy.engine.score([TokenSequence(s.ids, s.trained[-1:])], 1.0).logprobs.item() for s in shortest
    ]
    if not scores or sum(scores) / len(scores) > math.log(4 / len(template.tokenizer)):
        return None
    return str(template.tokenizer.convert_ids_to_tokens(shortest[0].ids[-1]))
