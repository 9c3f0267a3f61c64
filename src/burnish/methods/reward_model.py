"""The built-in `reward_model`. It needs torch, so it lives here and is imported only when it is named."""

from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForSequenceClassification
from pydantic import InstanceOf, validate_call
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from burnish.config.fields import Count, Location
from burnish.config.prompting import prompting_of
from burnish.config.stored import trained_weights
from burnish.errors import InputError, describe, suggest
from burnish.model.devices import UNFUSED_ATTENTION, choose_device, choose_dtype
from burnish.model.loading.adapter_files import open_adapter
from burnish.model.loading.quantization import QUANTIZATION_FILE
from burnish.model.loading.score_head import SCORE_WEIGHT
from burnish.model.loading.source import quiet
from burnish.rewards.base import Batch, Completion, Failure, Reward, RewardContext, Score


class RewardModel(Reward):
    """A sequence classifier's one logit or, where it has several, the probability of `label`."""

    @validate_call
    def __init__(
        self,
        model: Location | InstanceOf[PreTrainedModel],
        label: str | None = None,
        max_length: Count | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._loaded = None if isinstance(model, str) else model
        self._source = trained_weights(model) if isinstance(model, str) else model.name_or_path
        self._label, self._max_length, self._tokenizer = label, max_length, tokenizer

    def start(self, context: RewardContext) -> list[str]:
        own = prompting_of(self._source) if self._source else {}
        self._system_prompt = own.pop("data.system_prompt", context.system_prompt)
        self._options = {
            k.partition(".")[2]: v for k, v in own.items() if k.startswith("chat_template_kwargs.")
        }
        if (Path(self._source) / QUANTIZATION_FILE).is_file():
            raise InputError(
                f"The reward model '{self._source}' was trained on quantised weights. Merge it with "
                "`burnish export`, and name the result."
            )
        device = choose_device(context.device)  # among ranks, a bare "cuda" is this rank's own
        dtype = choose_dtype(context.dtype, device)
        if dtype == torch.float16 and context.dtype == "auto":  # no probe would see this model overflow
            dtype = torch.float32
        attention: dict[str, Any] = {
            "attn_implementation": "eager" if device.type in UNFUSED_ATTENTION else None
        }
        try:
            with quiet():
                if isinstance(self._tokenizer, str | None):
                    name = self._tokenizer or self._source
                    self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                model, report = self._loaded, {"missing_keys": list[str]()}
                if (
                    model is None
                    and (adapter := open_adapter(self._source))
                    and SCORE_WEIGHT in adapter.tensors
                ):
                    model = AutoPeftModelForSequenceClassification.from_pretrained(
                        self._source, dtype=dtype, num_labels=len(adapter.tensors[SCORE_WEIGHT]), **attention
                    )
                elif model is None:
                    model, report = AutoModelForSequenceClassification.from_pretrained(
                        self._source,
                        dtype=dtype,
                        trust_remote_code=False,
                        output_loading_info=True,
                        **attention,
                    )
        except Exception as error:  # the hub and the file formats share no narrower base
            raise InputError(
                f"The reward model '{self._source}' cannot be loaded ({describe(error)}). Check its name."
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"The reward model '{self._source}' lacks {missing[0]}, so its scores would be random. "
                "Name a model that was trained for sequence classification."
            )
        if self._loaded is None and getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the default one silently leaves soft-capping out
        self._model, labels = model.to(device).eval(), model.config.id2label
        self._index = next((index for index, name in labels.items() if name == self._label), None)
        if self._index is None and (len(labels) > 1 or self._label):
            raise InputError(
                f"The reward model '{self._source}' needs the 'label' to reward. "
                f"{suggest(self._label or '', labels.values())}"
            )
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._limit = min(filter(None, (self._max_length, positions, self._tokenizer.model_max_length)))
        return []

    def score(self, batch: Batch) -> list[Score]:
        """One at a time: these models find their last token by the padding id, which is often the EOS too."""
        scores: dict[str, Score] = {}
        results: list[Score] = []
        for completion in batch.completions:
            try:
                encoded = self._encode(completion)
            except Exception as error:  # a template is a program, and can raise anything
                results.append(Failure(f"its chat template refuses the messages ({describe(error)})"))
                continue
            if (key := str(encoded)) not in scores:
                scores[key] = self._score(encoded)
            results.append(scores[key])
        return results

    def _encode(self, completion: Completion) -> dict[str, list[int]]:
        tokenizer, row = self._tokenizer, completion.row
        reply = (
            completion.episode.transcript
            if completion.episode
            else [{"role": "assistant", "content": completion.text}]
        )
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(
                [*row.conversation(self._system_prompt), *reply], tokenize=False, **self._options
            )
            return dict(tokenizer(text, add_special_tokens=False, verbose=False))
        if tokenizer.sep_token:  # an encoder, which takes the two as a pair
            return dict(tokenizer(row.text, completion.text, verbose=False))
        return dict(tokenizer(row.text + completion.text, verbose=False))

    @torch.inference_mode()
    def _score(self, encoded: dict[str, Any]) -> Score:
        length = len(encoded["input_ids"])
        if length > self._limit:  # cutting it would score text that the model did not write
            return Failure(f"the prompt and completion are over the reward model's {self._limit:,} tokens")
        inputs = {key: torch.tensor([ids], device=self._model.device) for key, ids in encoded.items()}
        logits = self._model(**inputs).logits[0].float()
        score = logits[0] if len(logits) == 1 else logits.softmax(0)[self._index]
        return float(score) if score.isfinite() else Failure("the reward model's output is not finite")
