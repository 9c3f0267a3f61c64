"""One run from start to end: load, resume if there is a checkpoint, and train."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from burnish.config.prompting import OF_ROWS
from burnish.config.schema import TASK_KEYS
from burnish.data.order import Batches, encode_held_out
from burnish.data.prompts import shared_prompting
from burnish.data.survey import SURVEY, SurveyFile
from burnish.doctor.report import refresh_report
from burnish.errors import InputError
from burnish.learner.schedule import learning_rate
from burnish.logs import records
from burnish.logs.display import Display
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.logs.trackers import Tracked, Trackers
from burnish.logs.writer import LogWriter
from burnish.methods.base import Method
from burnish.model.loading.source import open_source
from burnish.ranks import Ranks
from burnish.training import loop
from burnish.training.build import Setup, check_start, computing
from burnish.training.callbacks.evaluation import Evaluator, StopEvaluator
from burnish.training.callbacks.logs import MetricLogger, SampleLogger, StepClock
from burnish.training.callbacks.monitor import Monitor
from burnish.training.callbacks.saving import Saver, StatefulRewards
from burnish.training.callbacks.user import UserCallback
from burnish.training.checkpoints import Progress, checkpoint_path, latest_progress, read_snapshot
from burnish.training.driver import Driver
from burnish.training.held_out import HeldOut
from burnish.training.inputs import Inputs
from burnish.training.introduction import introduce
from burnish.training.plugin_state import PluginState
from burnish.training.resume import announce_resume, check_resumable, restore_logs
from burnish.training.run import Callback, Callbacks, Plan, Run
from burnish.training.stages import Stages


def run_job(
    stages: Stages, inputs: Inputs, folder: RunFolder, display: Display, ranks: Ranks
) -> tuple[Progress, HeldOut]:
    """Trains the main stage. Returns where it ended, and the held-out results."""
    with computing(folder.path):
        job = _Job(stages, inputs, folder, display, ranks)
        with closing(job):
            return job.finished() or job.train(), job.held_out


class _Job:
    def __init__(
        self, stages: Stages, inputs: Inputs, folder: RunFolder, display: Display, ranks: Ranks
    ) -> None:
        """Tokenises the rows and finds where the run stands. No weights are loaded yet."""
        config, loaded, tokenizer = stages.main, stages.loaded, stages.tokenizer
        self._driver = driver = stages.driver or Driver()
        self._config, self._code, self._folder, self._display = config, inputs.code, folder, display
        self._rows, self._ranks, self._loaded = inputs.rows, ranks, loaded
        self._progress = ranks.on_main(lambda: latest_progress(folder.path, display.warn))
        self._final = ranks.on_main(lambda: read_snapshot(folder.path / FINAL, display.warn))
        if tokenizer is None and folder.recorded.get("own_tokenizer") and self._progress.step:
            tokenizer = checkpoint_path(folder.path, self._progress.step)
        source, self._has_own_tokenizer = (
            open_source(config.model, tokenizer=tokenizer, quantize=config.quantize),
            tokenizer is not None,
        )
        check_start(source, folder.recorded)
        source = loaded.amend(source) if loaded else source
        if self._progress.step:  # a loaded model may have had stop tokens that its files lack
            source = replace(source, stop_ids=folder.recorded.get("stop_ids", source.stop_ids))
            source = replace(source, resumed=checkpoint_path(folder.path, self._progress.step))
        self._setup = setup = Setup(config, source, display, inputs.rows)
        draws = None if driver.epochs else config.steps and config.steps * config.rows_per_batch
        survey = SurveyFile(
            folder.path / SURVEY, setup.template, _tokenising(folder.settings, source.context_length)
        )
        self._batches = Batches(
            inputs.rows, setup.encoder, config.seed, draws, display, survey, driver.epochs
        )
        self.held_out = HeldOut(
            folder.path,
            encode_held_out(inputs.eval_rows, setup.encoder, display),
            setup.questions(inputs.questions),
            inputs.questions and config.rewards and [folder.settings.get(key) for key in TASK_KEYS],
            display,
            PluginState(replace(inputs.code, callbacks=[]).objects()),
        )
        epoch = self._batches.epoch_length(config.rows_per_batch)
        total = config.total_steps(epoch)
        if folder.recorded and not folder.has_changed("steps", "epochs"):
            total = folder.recorded["steps"]  # a newer version may drop rows that the run counted
        self._plan = Plan(total, epoch, config.rows_per_batch, config.updates_per_batch)
        if len(set(ranks.gather(lambda: (source.fingerprint(), self.held_out.data)))) > 1:
            raise InputError(
                "The ranks have different models or held-out rows. Give every host the same files."
            )

        ranks.on_main(lambda: restore_logs(folder.path, self._progress.step, display.warn))
        reached = self._progress.step or (self._final.step if self._final else 0)
        if reached or self._final:
            ranks.gather(self.held_out.restore)
        self._is_edited = folder.compare_code(reached, display.warn)
        stops = [
            each
            for each in (self._progress, self._final)
            if each and each.is_stopped and each.step == reached
        ]
        # It is recorded, since the next start finds no change, and may find no later checkpoint either.
        self._reopened_at = folder.recorded.get("reopened_at")
        if stops and (folder.has_changed("steps", "epochs", "callbacks") or folder.has_edited("callback")):
            self._reopened_at = reached
        self._is_stopped = bool(stops) and self._reopened_at != reached and not driver.steers

    def close(self) -> None:
        self._setup.close()

    def finished(self) -> Progress | None:
        """Where the run ended, if there is nothing left to do."""
        final, end = self._final, self._progress.step if self._is_stopped else self._plan.steps
        if not final or not final.step == end >= self._progress.step or self.held_out.needs("after", end):
            return None
        if self._is_stopped:
            self._display.note(f"A callback stopped this run at step {end}. Change 'steps' to train on.")
        else:
            self._display.note(f"This run has already finished its {end} steps. Raise 'steps' to train on.")
        if self._loaded:
            self._loaded.prepare(self._setup.source, self._config.lora, None, self._config.seed)
            self._loaded.take_weights(self._folder.path / FINAL, self._setup.template.stops)
        return final

    def train(self) -> Progress:
        config, folder, display = self._config, self._folder, self._display
        self._ranks.on_main(lambda: check_resumable(folder, self._progress, self._final, self._plan.steps))
        method, plugins = self._start(), PluginState(self._code.objects())
        learner, rollouts = method.parts.learner, method.parts.rollouts
        self._restore(method, plugins)
        if self._loaded:
            self._loaded.keep_weights()

        tracked = Tracked(folder.path, folder.settings, self._progress.step)
        trackers = Trackers(() if self._ranks.rank else config.trackers, tracked, display.warn)
        evaluated = [config.best_by[0]] if config.eval_every else []
        logs = LogWriter(folder.path, [*config.main_metrics, *evaluated], trackers.send)
        saver, callbacks = self._callbacks(method, logs)
        tokenizer = self._setup.source.tokenizer
        run = Run(
            folder.path,
            self._plan,
            self._progress,
            learner.policy,
            tokenizer,
            logs.history,
            plugins,
            callbacks,
        )
        run.wants_stop = self._is_stopped
        self._ranks.on_main(lambda: self._open_folder(learner.policy.facts(), logs))
        with trackers, display.training(run.step, self._plan.steps, config.shown):
            with _saving_on_failure(run, saver, self._driver, display):
                callbacks.on_start(run)
                if run.progress.owes_eval:  # the last attempt was broken off in this step's evaluation
                    callbacks.on_step(run, run.progress.unlogged[-1])
                run.release_interrupts()
                loop.train(run, self._batches, method, learner, rollouts)
            callbacks.on_end(run)
            run.release_interrupts()
        if self._loaded:
            self._loaded.take_shards(learner.policy.weights.collect(everywhere=True))
        if (best := run.progress.best) and not self._driver.steers:
            display.note(
                f"The best {config.best_by[0]}, {best['value']:.4g}, was at step {best['step']}. "
                "Its checkpoint is kept; --best chooses it."
            )
        return run.progress

    def _start(self) -> Method[Any, Any]:
        """Load the starting weights, and measure what needs them."""
        config, folder, plan, held_out = self._config, self._folder, self._plan, self.held_out
        recorded = folder.recorded | self._progress.budget
        if folder.has_changed("engine."):  # then the budget and the kernels are chosen afresh
            recorded.pop("tokens_per_pass", None)
            recorded.pop("c_kernels", None)
        if folder.has_changed("dtype"):
            recorded.pop("dtype", None)
        method = self._setup.method(
            self._code, folder.path, plan.steps, recorded, self._ranks, self._loaded, self._driver.reference
        )
        policy, template = method.parts.learner.policy, self._setup.template
        policy.weights.add_stop_ids(template.stops)
        introduce(config, plan.steps, policy, template, self._batches, self._display)
        if held_out.needs("before", 0) or (self._is_edited and held_out.rows):
            held_out.measure("before", method, plan.state(0))
        held_out.forget("after")
        batches = self._batches.until_all_are_seen(plan.rows_per_batch, plan.steps)
        step = self._progress.step
        method.prepare(held_out.rows, batches, checkpoint_path(folder.path, step) if step else None)
        if folder.has_edited("reward"):
            method.forget_scores()
        self._driver.attach(method, self._setup.encoder, held_out)
        return method

    def _restore(self, method: Method[Any, Any], plugins: PluginState) -> None:
        learner, step = method.parts.learner, self._progress.step
        if step:
            learner.restore(checkpoint := checkpoint_path(self._folder.path, step), step)
            method.parts.rollouts.update_weights(learner)
            self._ranks.gather(lambda: plugins.load(checkpoint, self._ranks.rank))
        if self._folder.recorded:
            rate = partial(learning_rate, self._config.optimizer, self._config.peak_lr)
            announce_resume(self._folder, step, self._plan.steps, rate, learner.policy.facts(), self._display)

    def _callbacks(self, method: Method[Any, Any], logs: LogWriter) -> tuple[Saver, Callback]:
        config, display, driver = self._config, self._display, self._driver
        report = partial(refresh_report, self._folder.path, display.warn)
        state = partial(self._trainer_state, logs)
        every = None if driver.steers else config.save_every
        saver = Saver(method, driver, every, config.keep_checkpoints, state, report)
        evaluator = Evaluator(method, self.held_out, config.eval_every, config.best_by, report)
        users = [driver, *map(UserCallback, self._code.callbacks)]
        logger = MetricLogger(logs, config.log_every, display)
        monitor = Monitor(
            self._folder.settings,
            self._plan.steps,
            "loss" in self._code.plugins,
            display.warn,
            bool(driver.reference),
        )
        has_state = not PluginState(self._code.rewards.functions).is_empty
        return saver, Callbacks(
            [
                *[StatefulRewards(method)] * has_state,
                SampleLogger(logs),
                evaluator,
                *users,
                StopEvaluator(evaluator),
                logger,
                monitor,
                saver,
                StepClock(),
            ],
            at_end=[logger, saver, evaluator, *users],
        )

    def _open_folder(self, facts: dict[str, Any], logs: LogWriter) -> None:
        folder, template, first = self._folder, self._setup.template, self._batches.first.row
        facts = {
            "steps": self._plan.steps,
            "weights": self._setup.source.fingerprint(),
            "stop_ids": sorted(template.stops),
            "chat": bool(self._config.environment)
            or template.is_chat(first)
            or template.is_preformatted(first),
            "eval_split": self._config.data.eval_split,
            "own_tokenizer": self._has_own_tokenizer,
            OF_ROWS: shared_prompting(self._rows),
            **({} if self._reopened_at is None else {"reopened_at": self._reopened_at}),
            **({"judge_odds": True} if folder.recorded.get("judge_odds", not folder.recorded) else {}),
            **facts,
        }
        if not folder.recorded:  # first, or a kill would leave files that nothing marks as a run's
            folder.write_config(**facts)
        # It may refuse the logs, before anything has changed.
        logs.open(self._progress.step, not self._progress.owes_eval, folder.code_changes)
        if not self._progress.step:
            folder.forget_comparison()
        if folder.recorded:
            folder.write_config(**facts)
        self.held_out.save()
        self._batches.remember()

    def _trainer_state(self, logs: LogWriter, run: Run) -> dict[str, Any]:
        logs.sync()  # a checkpoint must never be ahead of the logs
        config, plan, best = self._config, self._plan, run.progress.best
        known = {
            "best_global_step": best and best["step"],
            "best_metric": best and best["value"],
            "best_model_checkpoint": best and f"checkpoint-{best['step']}",
            "eval_steps": config.eval_every or plan.steps,
            "logging_steps": config.log_every,
            "max_steps": plan.steps,
            "num_train_epochs": math.ceil(plan.epoch(plan.steps)),
            "save_steps": config.save_every,
            "train_batch_size": plan.rows_per_batch * config.sequences_per_row,
        }
        last = {"step": run.step, "epoch": plan.epoch(run.step), "num_tokens": run.progress.num_tokens}
        return records.trainer_state(logs.history, last, known)


@contextmanager
def _saving_on_failure(run: Run, saver: Saver, driver: Driver, display: Display) -> Iterator[None]:
    """Whatever ends the loop early, the last whole step is saved if it can be."""
    with run.interrupts:
        try:
            yield
        except BaseException as error:
            if not run.interrupts.is_held and run.ranks.agree_on(error):
                run.hold_interrupts()
                saver.checkpoint(run)
            if step := saver.saved.step:
                display.note(f"Saved at step {step}. {driver.how_to_resume}")
            raise


def _tokenising(settings: dict[str, Any], context_length: int | None) -> list[Any]:
    """What decides which rows are dropped, beside the tokenizer."""
    data = {key: value for key, value in settings["data"].items() if key not in ("train", "eval")}
    own = [settings.get(key) for key in ("method", "max_length", "max_new_tokens", "chat_template_kwargs")]
    return [data, own, context_length]
