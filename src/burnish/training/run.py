"""One run from start to end: load, resume if there is a checkpoint, train, and compare."""

import math
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

from burnish.config.schema import Config
from burnish.data.order import Batches, encode_held_out
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.survey import SURVEY, SurveyFile
from burnish.data.targets import Target, Written
from burnish.data.template import Template, add_plain_template
from burnish.doctor.report import refresh_report
from burnish.errors import InputError, counted, shortened
from burnish.logs.display import Display
from burnish.logs.records import best_metric
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.logs.trackers import Trackers
from burnish.logs.writer import LogWriter
from burnish.model.loading import Source, open_source
from burnish.model.policy import Policy
from burnish.ranks import Ranks
from burnish.rewards.suite import RewardSuite
from burnish.training import setup
from burnish.training.checkpoints import (
    Progress,
    checkpoint_path,
    latest_progress,
    read_snapshot,
)
from burnish.training.held_out import HeldOut
from burnish.training.loop import Trainer
from burnish.training.resume import announce_resume, check_resumable, restore_logs


def run(
    config: Config,
    rows: Rows,
    eval_rows: list[Row],
    rewards: RewardSuite,
    folder: RunFolder,
    display: Display,
    ranks: Ranks,
) -> tuple[Progress, HeldOut]:
    """Returns where the run ended, and the held-out results."""
    with setup.computing(folder.path):
        source, template = open_model(config, rows, folder.recorded, display)
        encode = setup.make_encoder(config, source, template, display)
        draws = config.steps and config.steps * config.rows_per_batch
        survey = SurveyFile(folder.path / SURVEY, config, template, source.context_length)
        batches = Batches(rows, encode, config.seed, draws, display, survey)
        held_out = HeldOut(folder.path, encode_held_out(eval_rows, encode, display), display)
        total = config.total_steps(batches.size)
        if folder.recorded and not any(change.startswith(("steps", "epochs")) for change in folder.changes):
            total = folder.recorded["steps"]  # a newer version may drop rows that the run counted
        if len(set(ranks.gather(lambda: (source.fingerprint(), held_out.data)))) > 1:
            raise InputError(
                "The ranks have different models or held-out rows. Give every host the same files."
            )

        progress = ranks.on_main(lambda: latest_progress(folder.path, display.warn))
        final = ranks.on_main(lambda: read_snapshot(folder.path / FINAL, display.warn))
        ranks.on_main(lambda: restore_logs(folder.path, progress.step, display.warn))
        if progress.step or final:
            ranks.gather(held_out.restore)
        is_edited = folder.compare_code(progress.step or (final.step if final else 0), display.warn)
        if final and final.step == total >= progress.step and not held_out.needs("after", total):
            display.note(f"This run has already finished its {total} steps. Raise 'steps' to train on.")
            return final, held_out
        ranks.on_main(lambda: check_resumable(folder, progress, final, total))

        setup.use_device(config, ranks)
        for warning in rewards.start(config, folder.path):
            display.warn(warning)
        recorded = folder.recorded | progress.budget
        if any(change.startswith("engine.") for change in folder.changes):
            recorded.pop("tokens_per_pass", None)  # so the budget is chosen afresh
        policy = setup.load_policy(config, source, recorded, display, ranks)
        policy.add_stop_ids(template.stops)
        introduce(config, policy, template, batches, display)
        method = setup.make_method(config, policy, template, rewards)
        trainer = Trainer(config, policy, source.tokenizer, method, batches, total, held_out, display)
        if held_out.needs("before", 0) or (is_edited and held_out.rows):
            held_out.measure("before", method, trainer.state)
        first_epoch = range(min(total, math.ceil(batches.size / config.rows_per_batch)))
        method.prepare(
            chain([held_out.rows], (batches.take(number, config.rows_per_batch) for number in first_epoch)),
            checkpoint_path(folder.path, progress.step) if progress.step else None,
            lambda message: display.note(message, "dim"),
        )
        if progress.step:
            trainer.restore(progress)
        if folder.recorded:
            announce_resume(config, folder, progress, total, policy.facts(), display)

        trackers = Trackers(
            config.model_copy(update={"trackers": []}) if ranks.rank else config, progress.step, display.warn
        )
        logs = LogWriter(config, trackers.send)
        first = batches.first.row
        facts = {"steps": total, "weights": source.fingerprint(), "stop_ids": sorted(template.stops)}
        facts["chat"] = bool(config.environment) or template.is_chat(first) or template.is_preformatted(first)
        facts |= {"eval_split": config.data.eval_split, **policy.facts()}
        held_out.forget("after")
        ranks.on_main(lambda: _open_folder(folder, facts, logs, progress, held_out))
        ranks.on_main(batches.remember)
        with trackers, display.training(progress.step, total, config.method):
            ended = trainer.train(logs)
        if held_out.needs("after", total):
            held_out.measure("after", method, trainer.state)
        ranks.on_main(held_out.save)
        if held_out.rows:
            ranks.on_main(lambda: refresh_report(folder.path, display.warn))
        if ended.best:
            display.note(
                f"The best {best_metric(config.method)[0]}, {ended.best['value']:.4g}, was at step "
                f"{ended.best['step']}. Its checkpoint is kept; --best chooses it."
            )
        return ended, held_out


def _open_folder(
    folder: RunFolder, facts: dict[str, Any], logs: LogWriter, progress: Progress, held_out: HeldOut
) -> None:
    if not folder.recorded:  # first, or a kill would leave files that nothing marks as a run's
        folder.write_config(**facts)
    # It may refuse the logs, before anything has changed.
    logs.open(progress.step, not progress.owes_eval, folder.code_changes)
    if not progress.step:
        folder.forget_comparison()
    if folder.recorded:
        folder.write_config(**facts)
    held_out.save()


def open_model(
    config: Config, rows: Rows, recorded: dict[str, Any], display: Display
) -> tuple[Source, Template]:
    source = open_source(config.model)
    setup.check_start(source, recorded)
    if not source.tokenizer.chat_template and _needs_template(config, rows):
        add_plain_template(source.tokenizer)
        display.note("The model has no chat template, so it gets a plain one, which is saved with it.")
    return source, setup.make_template(config, source)


def _needs_template(config: Config, rows: Rows) -> bool:
    if config.data.chat is False and not config.environment:
        return any(isinstance(row.prompt, list) for row in rows)
    return rows.wants_chat or bool(config.data.chat)


def introduce(
    config: Config,
    policy: Policy,
    template: Template,
    batches: Batches[Any],
    display: Display,
    example: bool = True,
) -> None:
    ranks, spread = policy.ranks.size, "sharded over" if policy.is_sharded else "replicated on"
    spread = f", {spread} {ranks} ranks" * (ranks > 1)
    trained = sum(parameter.numel() for parameter in policy.parameters.values())
    display.note(
        f"{config.method.upper()} on {config.model}: {'LoRA' if config.lora else 'all weights'}, "
        f"{trained:,} parameters, {policy.facts()['dtype']} on {policy.device}{spread}.",
        "bold",
    )
    one = ""
    if example and not config.environment:
        row = batches.first
        shown = row.replies[0][-1] if isinstance(row, Written) else Target(row.ids, ())
        one = f" One, as the model sees it: {shortened(marked(template, shown.ids, shown.scored), 320)!r}"
    display.note(f"{counted(batches.size, 'row')}.{one}", "dim")
    if not template.stops:
        display.warn("The model has no stop token, so every completion will run to max_new_tokens.")
    if config.method == "grpo" or not config.lora or config.lora.tokens:
        return
    if token := setup.unlearned_stop(policy, template, batches.take(0, config.batch_size)):
        display.warn(
            f"The model all but never ends a reply with {token}, and LoRA leaves that token's own weights "
            f"as they are, so it may not learn to stop. To train them, set 'lora.tokens=[\"{token}\"]'."
        )


def marked(template: Template, ids: Sequence[int], scored: Sequence[int]) -> str:
    """With the tokens that carry loss in double brackets."""
    runs, decode = groupby(range(len(ids)), set(scored).__contains__), template.tokenizer.decode
    return "".join(("[[{}]]" if on else "{}").format(decode([ids[p] for p in run])) for on, run in runs)
