"""`burnish.Learner`: the parts of `burnish.train`, for a loop of the user's own."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from burnish.config.load import load_learner_config
from burnish.config.schema import ADAPTER_FILE, DataConfig
from burnish.core.metrics import Metrics
from burnish.core.rollouts import Request, Sampling, with_retries
from burnish.core.sequences import TokenSequence, Trajectory
from burnish.data.messages import Message, about_media, read_turns
from burnish.data.prompts import encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.data.targets import encode_replies
from burnish.data.template import Template, add_plain_template
from burnish.errors import InputError, brief, require
from burnish.learner.batch import TokenBatch, Trainable, check_tokens, offered_arguments, read_batch
from burnish.learner.objective import Loss
from burnish.logs.display import Display
from burnish.logs.files import as_os_error, replacing_files
from burnish.methods.rollouts import as_completion
from burnish.model.loading.checksums import matches_its_files
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.quantization import QUANTIZATION_FILE
from burnish.model.loading.source import open_source
from burnish.plugins.calls import Plugin
from burnish.training.build import build, computing, model_loader
from burnish.training.interrupts import Interrupts
from burnish.training.launch import joined_ranks

Prompt = str | list[Message]

# The arguments of a loss that come from the model, so that no input can stand in for them.
_COMPUTED = {"logprobs", "entropy", "sequence_ids", "chosen", "rejected", "chosen_length", "rejected_length"}


class Learner:
    """A model that samples and takes gradient steps, on the fast path.

    `model` is a name, a folder, or a loaded transformers or peft model. The settings are those of a config:
    `lora`, `quantize`, `optimizer`, `seed`, `chat_template_kwargs`, `device`, `dtype` and `engine`. The
    learning rate is constant, unless `steps` gives the schedule a length.

    With `lora=None`, the reference is a second copy of the model. It is kept if `keep_reference` is set, or
    if the first step's loss asks for it. Under torchrun, every rank makes the same calls.
    """

    def __init__(
        self, model: Any, *, tokenizer: Any = None, keep_reference: bool = False, **settings: Any
    ) -> None:
        config = load_learner_config(settings)
        with ExitStack() as stack, computing(None):
            self._ranks = stack.enter_context(joined_ranks())
            self._display = Display("silent" if self._ranks.rank else "none")
            self._loaded = None
            self._lacks_base = False
            if isinstance(model, str | os.PathLike):
                source = open_source(os.path.expanduser(model), None, tokenizer, config.quantize)  # noqa: PTH111
            else:
                self._loaded = loaded = LoadedModel(model, tokenizer)
                loaded.share_new_adapter(self._ranks)
                stack.callback(loaded.hand_back)
                source, config = loaded.source(), loaded.adapt(config, self._ranks.size > 1)
                self._lacks_base = bool(config.lora) and not matches_its_files(
                    loaded.model, may_be_rounded=True, may_be_resized=True, may_be_quantized=True
                )
            for caveat in source.caveats:
                self._display.warn(caveat)
            self.tokenizer, self._source, self._seed = source.tokenizer, source, config.seed
            self._make_template = partial(
                Template,
                self.tokenizer,
                DataConfig(train=""),
                source.stop_ids,
                source.vocabulary,
                config.chat_template_kwargs,
            )
            self._template, self._vocabulary = self._make_template(), source.vocabulary
            load = model_loader(config, source, self._loaded, self._ranks)
            self._learner, self._rollouts = build(
                config, load, self._display.warn, total_steps=config.steps or 1, ranks=self._ranks
            )
            stack.callback(self._rollouts.close)
            weights = self._learner.policy.weights
            stack.callback(weights.leave_reference)
            weights.add_stop_ids(self._template.stops)
            if weights.has_lora or keep_reference:
                weights.freeze_reference()
            self.model = self._learner.policy.model
            """The transformers or peft model. Between calls, its own `forward` and `generate` work."""
            if self._lacks_base:  # or the adapter would load on other weights without a word
                self.model.peft_config["default"].base_model_name_or_path = None
            self._total, self._drawn, self._tally = config.steps, 0, Tally()
            self._version, self._has_gradient = 0, False
            self._stack: ExitStack | None = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        stack, self._stack = self._stack, None
        if stack:
            if self._loaded and error is None:
                self._loaded.take_shards(self._learner.policy.weights.collect(everywhere=True))
            stack.__exit__(kind, error, traceback)
            del self._learner, self._rollouts

    def close(self) -> None:
        """Free the optimizer and the sampler. `model` keeps the trained weights."""
        self.__exit__(None, None, None)

    @property
    def version(self) -> int:
        """The optimizer steps taken so far."""
        return self._version

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        *,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> list[list[Trajectory]]:
        """`n` trajectories for each prompt, a string or a list of messages. Temperature 0 is greedy."""
        is_list = not isinstance(prompts, str | Mapping) and hasattr(prompts, "__iter__")
        require(is_list, "prompts", prompts, "a list of prompts")
        for name, count, least in (("n", n, 1), ("max_new_tokens", max_new_tokens, 1), ("top_k", top_k, 0)):
            require(type(count) is int and count >= least, name, count, f"a whole number from {least}")
        require(
            isinstance(temperature, int | float) and 0 <= temperature < math.inf,
            "temperature",
            temperature,
            "a number from 0",
        )
        require(isinstance(top_p, int | float) and 0 < top_p <= 1, "top_p", top_p, "above 0 and at most 1")
        with self._working():
            context = self._source.context_length
            rows = [self._row(f"Prompt {number}", prompt) for number, prompt in enumerate(prompts, 1)]
            limit = context and context - max_new_tokens
            encoded = [self._encoded(partial(encode_prompt, self._template, limit), row) for row in rows]
            repeated = [prompt for prompt in encoded for _ in range(n)]
            # The streams of burnish.train. They count on through the calls that are made between two steps.
            seeds = [(self._seed, self.version, self._drawn + index, 1) for index in range(len(repeated))]
            self._drawn += len(repeated) if temperature else 0
            requests = [Request(prompt.ids, seed) for prompt, seed in zip(repeated, seeds, strict=True)]
            own = requests[self._ranks.share(len(requests), n)]
            sampling = Sampling(max_new_tokens, self._template.stops, temperature, top_k, top_p)
            submit = partial(
                with_retries, self._rollouts, len(own), partial(self._rollouts.submit, own, sampling)
            )
            with self._rollouts.serving():
                trajectories = list(chain(*self._ranks.gather(submit)))
        self._learner.adopt(trajectories)
        for prompt, trajectory in zip(repeated, trajectories, strict=True):
            trajectory.text = as_completion(prompt, trajectory, self._template).text
        return [trajectories[start : start + n] for start in range(0, len(trajectories), n)]

    def encode(self, prompt: Prompt, completion: str) -> TokenSequence:
        """A written reply as SFT and DPO see it: only the completion and its stop token are trained."""
        require(isinstance(completion, str) and bool(completion), "completion", completion, "some text")
        with self._working():
            row = self._row("The prompt", prompt)
            row = replace(row, replies=(completion,))
            encode = partial(encode_replies, self._template, self._source.context_length or 2**31)
            ((sequence,),) = self._encoded(encode, row).replies
        return sequence  # type: ignore[no-any-return]

    def logprobs(
        self, sequences: Iterable[TokenSequence | Trajectory], reference: bool = False
    ) -> list[Tensor]:
        """Of each sequence's trained tokens, without gradients. `reference` is the starting model."""
        with self._working():
            if self._batch(sequences := list(sequences)).is_pairs:
                raise InputError("logprobs takes single sequences. Give each side of a pair by itself.")
            scores = self._learner.score(sequences, reference=reference)
        found = dict(zip(scores.items, scores.by_item(scores.tokens.logprobs), strict=True))
        return [found.get(item, scores.tokens.logprobs[:0]) for item in range(len(sequences))]

    def forward_backward(
        self, sequences: Iterable[Trainable], loss: Callable[..., Tensor], **inputs: Any
    ) -> Metrics:
        """Add the gradient of the loss's mean over all trained tokens, or over all (chosen, rejected) pairs.

        The loss is given the arguments that it declares. An input is a constant, or a list with a number or a
        number a token for each sequence. The gradients of several calls add up until `step`.
        """
        plugin, sequences = Plugin("loss", loss), list(sequences)
        with self._working():
            for name in sorted(inputs.keys() & _COMPUTED):
                raise InputError(f"'{name}' is computed by the learner. Give your input another name.")
            for name in sorted(inputs.keys() - plugin.parameters) if not plugin.takes_all else ():
                raise InputError(
                    f"{plugin.label} has no argument '{name}'. Add it there, or leave it out here."
                )
            plugin.check([*offered_arguments(self._batch(sequences)), *inputs])
            metrics = self._learner.forward_backward(sequences, Loss([plugin]), **inputs)
        self._has_gradient = True
        return metrics

    def step(self, lr: float | None = None) -> Metrics:
        """Apply the gradient and clear it. `lr` stands in for the schedule's rate."""
        require(
            lr is None or (isinstance(lr, int | float) and 0 <= lr < math.inf), "lr", lr, "a number from 0"
        )
        with self._working():
            parameters = self._learner.policy.weights.parameters.values()
            if not self._has_gradient and all(parameter.grad is None for parameter in parameters):
                raise InputError("There is no gradient to apply. Call forward_backward before each step.")
            if lr is None and self._total and self.version >= self._total:
                raise InputError(
                    f"The schedule has ended, after steps={self._total}. Raise that, or pass 'lr'."
                )
            with Interrupts(self._ranks) as interrupts:
                interrupts.hold()  # or Ctrl-C might leave half of the weights updated
                metrics = self._learner.step(lr)
                self._rollouts.update_weights(self._learner)
                self._version, self._drawn, self._has_gradient = self._learner.version, 0, False
                interrupts.release()
        if metrics["skipped_update"]:
            self._display.warn(f"Step {self.version}: the gradient is not finite, so the update was skipped.")
        return metrics

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the adapter, or with `lora=None` the model, with its tokenizer. Returns the folder."""
        path = Path(folder).expanduser().resolve()

        def write() -> None:
            with replacing_files(path) as partial_folder, as_os_error():
                weights.save(partial_folder, collected)
                self.tokenizer.save_pretrained(partial_folder)
            if not self._source.quantization:  # it would speak for an adapter that has been replaced
                (path / QUANTIZATION_FILE).unlink(missing_ok=True)

        with self._working(path):
            weights = self._learner.policy.weights
            other, file = ("a model", "config.json") if weights.has_lora else ("an adapter", ADAPTER_FILE)
            if (path / file).exists():  # loaders would take that, and not what is written now
                raise InputError(f"{folder} holds {other}. Save to another folder.")
            collected = weights.collect()
            self._ranks.on_main(write)
        if self._lacks_base:
            self._display.warn(
                f"The adapter in {folder} names no base model, since no files are known to hold the weights "
                "that it was trained on. Save the model as you passed it, without an adapter, and set "
                f"base_model_name_or_path in {ADAPTER_FILE} to that folder."
            )
        return path

    @contextmanager
    def _working(self, folder: Path | None = None) -> Iterator[None]:
        if self._stack is None:
            raise InputError("This Learner is closed. Make a new one, with its `model` to go on from there.")
        self.model.eval()  # dropout would set the learner at odds with the sampler
        with computing(folder):
            yield

    def _batch(self, sequences: Sequence[Trainable]) -> TokenBatch:
        check_tokens(batch := read_batch(sequences), self._vocabulary)
        return batch

    def _row(self, place: str, prompt: Prompt) -> Row:
        if not isinstance(prompt, str | list) or not prompt:
            raise InputError(f"{place} is {brief(prompt)}. Make it a string, or a list of messages.")
        if isinstance(prompt, list) and not self.tokenizer.chat_template:
            add_plain_template(self.tokenizer)
            self._template = self._make_template()
            self._display.warn(
                "The model has no chat template, so it gets a plain one, which is saved with it."
            )
        objections: list[str] = []
        turns = prompt if isinstance(prompt, str) else read_turns(prompt, place, False, objections)
        if refusals := about_media(objections):
            raise InputError(refusals[0])
        return Row(place, turns, {})

    def _encoded(self, encode: Callable[[Row, Tally], Any], row: Row) -> Any:
        """Whatever happens to a row on its way to tokens is said once."""
        said = len(self._tally.events())
        try:
            return encode(row, self._tally)
        except Dropped as reason:
            raise InputError(f"{row.place} cannot be used: {reason}.") from None
        finally:
            for event in self._tally.events()[said:]:
                self._display.warn(f"Some prompts or replies {event}.")
