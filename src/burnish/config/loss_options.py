"""The options of the built-in losses, as in `loss: {use: sapo, temperature_neg: 1.1}`."""

import math
from collections.abc import Mapping
from typing import Any

from burnish.config.components import built_in_name, options_of
from burnish.errors import brief, suggest

SMOOTHED = ("sigmoid", "sigmoid_norm", "robust", "exo_pair", "udpo", "aot", "aot_unpaired")
DPO_LOSSES = (
    *SMOOTHED, "hinge", "ipo", "discopop", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down",
)  # fmt: skip
OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("dapo", "grpo", "dr_grpo", "luspo"), ("max_ratio",)),
    "bnpo": ("max_ratio", "chunk"),
    "sapo": ("temperature_pos", "temperature_neg"),
    "vespo": ("k_pos", "lambda_pos", "k_neg", "lambda_neg"),
    **dict.fromkeys(DPO_LOSSES, ("chunk",)),
    "discopop": ("tau", "chunk"),
    "mix": ("weights", "tau", "chunk"),
}


def check_loss_options(setting: Any) -> None:
    if not (name := built_in_name(setting)):
        return
    known, options = OPTIONS.get(name, ()), options_of(setting)
    for key in sorted(options.keys() - set(known)):
        own = f"the options {', '.join(known)}" if known else "no options"
        raise ValueError(f"'{name}' is built in, and has {own}. Settings such as '{key}' are top-level keys")
    if name == "mix":
        weights = options.pop("weights", None)
        if not weights or not isinstance(weights, Mapping):
            raise ValueError("the loss 'mix' needs 'weights', such as {sigmoid: 0.8, bco_pair: 0.2, sft: 1}")
        for part in sorted(weights.keys() - {*DPO_LOSSES, "sft"}):
            raise ValueError(f"'mix' has no loss {brief(part)}. {suggest(str(part), (*DPO_LOSSES, 'sft'))}")
        options |= weights
    for key, value in options.items():
        kinds, wanted = ((int,), "a whole number") if key == "chunk" else ((int, float), "a number")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise ValueError(f"the loss's '{key}' is {brief(value)}. Make it {wanted} above 0")
