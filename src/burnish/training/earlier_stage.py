"""Warns a run that prompts its starting model otherwise than the stage before it did."""

from collections.abc import Callable

from burnish.config.prompting import lost_prompting, prompting, prompting_of
from burnish.config.schema import Config
from burnish.data.rows import Rows


def warn_of_lost_prompting(
    config: Config, first: Config | None, rows: Rows, warn: Callable[[str], None]
) -> None:
    """`first` is the stage that `sft_first` asks for, which may not have run yet."""
    earlier = prompting(dict(first)) if first else prompting_of(config.model)
    now, row = prompting(dict(config)), next(iter(rows))
    # The rows may bring the same along themselves.
    if row.prompt and (first_message := row.conversation(None)[0])["role"] == "system":
        now.setdefault("data.system_prompt", first_message["content"])
    now |= {f"chat_template_kwargs.{key}": value for key, value in (row.template_options or {}).items()}
    source = "The stage sft_first" if first else f"The run that made {config.model}"
    for warning in lost_prompting(source, earlier, now):
        warn(warning)
