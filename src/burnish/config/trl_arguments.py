"""Every argument of TRL's trainers and configs, today's and older ones, as one of three kinds.

`burnish.trl` and `burnish init --from-trl` both go by this table, and docs/trl-arguments.md is made from it.
Each argument has TRL's default. A type in its place stands for None.
"""

from functools import cache
from types import GenericAlias
from typing import Any, Literal, NamedTuple

Kind = Literal["honoured", "not needed", "refused"]
GRPO, DPO, SFT = ("grpo",), ("dpo",), ("sft",)
ALL = GRPO + DPO + SFT


class Entry(NamedTuple):
    kind: Kind
    methods: tuple[str, ...]
    note: str  # what it does here, why it is not needed, or the nearest alternative
    defaults: dict[str, Any]
    setting: str = ""  # the one of Burnish's that takes its value as it is
    renamed: str = ""  # its name in today's TRL, if this is an older one
    is_field: bool = True  # of a config, and not only an argument of a trainer or of something given to one

    def default(self, name: str) -> Any:
        return None if isinstance(given := self.defaults[name], type | GenericAlias) else given

    def is_set(self, name: str, value: Any) -> bool:
        """Whether a value asks for anything. None, False, 0 and an empty list are alike."""
        return value is not None and bool(value or self.default(name)) and bool(value != self.default(name))


def _honoured(methods: tuple[str, ...], note: str, /, **defaults: Any) -> Entry:
    return Entry("honoured", methods, note, defaults)


def _setting(methods: tuple[str, ...], setting: str, /, **default: Any) -> Entry:
    return Entry("honoured", methods, f"`{setting}`", default, setting)


def _older(methods: tuple[str, ...], renamed: str, /, **default: Any) -> Entry:
    return Entry("honoured", methods, f"An older name of `{renamed}`.", default, renamed=renamed)


def _not_needed(methods: tuple[str, ...], reason: str, /, **defaults: Any) -> Entry:
    return Entry("not needed", methods, reason, defaults)


def _refused(methods: tuple[str, ...], alternative: str, /, **defaults: Any) -> Entry:
    return Entry("refused", methods, alternative, defaults)


def _on_trainer(kind: Kind, methods: tuple[str, ...], note: str, names: str) -> Entry:
    return Entry(kind, methods, note, dict.fromkeys(names.split()), is_field=False)


_OWN_LOSS = "Write it as a loss for `burnish.train`."

# fmt: off
TABLE = [
    _on_trainer("honoured", ALL,
                "A name, a folder, or a loaded model, which may have a LoRA adapter or be quantised.",
                "model"),
    _on_trainer("honoured", ALL, "The method's config, or a plain `TrainingArguments`.", "args"),
    _on_trainer("honoured", ALL,
                "A data set, a stream or a list of rows. `eval_dataset` may be a dict of those.",
                "train_dataset eval_dataset"),
    _on_trainer("honoured", ALL, "A tokenizer, or a processor for its tokenizer.",
                "processing_class tokenizer"),
    _on_trainer("honoured", ALL, "A `LoraConfig`.", "peft_config"),
    _on_trainer("honoured", ALL, "A `BitsAndBytesConfig`, for a model that is named.", "quantization_config"),
    _on_trainer("honoured", ALL, "Any `TrainerCallback`.", "callbacks"),
    _on_trainer("honoured", GRPO, "`rewards`: functions, and reward models by name or loaded.",
                "reward_funcs reward_processing_classes"),
    _on_trainer("honoured", GRPO, "`environment`, as `{use: tools, functions: [...], factory: ...}`.",
                "tools environment_factory"),
    _on_trainer("honoured", DPO, "A name or a loaded model.", "ref_model"),
    _on_trainer("honoured", SFT, "It may take one row or, as in older releases, a batch.", "formatting_func"),
    _on_trainer("honoured", SFT, "It is called on each row, for its `input_ids` and `labels`.",
                "data_collator"),

    _setting(ALL, "output", output_dir=str),
    _setting(ALL, "seed", seed=42),
    _setting(GRPO + DPO, "optimizer.lr", learning_rate=1e-6),
    _setting(SFT, "optimizer.lr", learning_rate=2e-5),
    _setting(ALL, "optimizer.weight_decay", weight_decay=0.0),
    _setting(ALL, "optimizer.eps", adam_epsilon=1e-8),
    _setting(ALL, "optimizer.max_grad_norm", max_grad_norm=1.0),
    _honoured(ALL, "`optimizer.betas`", adam_beta1=0.9, adam_beta2=0.999),
    _honoured(ALL, "`optimizer.name`. Use any form of AdamW, such as `adamw_torch` or `adamw_8bit`. None "
              "is paged.", optim="adamw_torch_fused"),
    _honoured(ALL, "`optimizer.schedule` and `min_lr_ratio`. Use `linear`, `cosine`, `constant`, "
              "`constant_with_warmup`, `cosine_with_min_lr`, `polynomial` of power 1, or "
              "`cosine_with_restarts` of one cycle.", lr_scheduler_type="linear", lr_scheduler_kwargs=dict),
    _honoured(ALL, "`optimizer.warmup`", warmup_steps=0, warmup_ratio=0.0),
    _honoured(ALL, "`steps`, `epochs`", max_steps=-1, num_train_epochs=3.0),
    _honoured(ALL, "Times the number of ranks, they make `batch_size`, or `prompts_per_step` x `group_size`.",
              per_device_train_batch_size=8, gradient_accumulation_steps=1),
    _honoured(ALL, "The rows come in TRL's order.", data_seed=int, dataloader_drop_last=False),
    _honoured(DPO + SFT, "`sequential` keeps the rows in order. Sampling by length is not needed, so those "
              "rows are shuffled.", train_sampling_strategy="random"),
    _honoured(ALL, "`dtype`. A CPU or a Mac computes in float32.", bf16=bool, fp16=False),
    _honoured(ALL, "`device: cpu`", use_cpu=False),
    _older(ALL, "use_cpu", no_cuda=bool),
    _honoured(ALL, "They go to `from_pretrained`, but for `device_map` and `attn_implementation`, which "
              "are not needed.", model_init_kwargs=dict, trust_remote_code=False),
    _setting(ALL, "chat_template_kwargs", chat_template_kwargs=dict),
    _honoured(ALL, "When `state.log_history` and the callbacks get a record. `metrics.jsonl` has every step.",
              logging_strategy="steps", logging_steps=10, logging_first_step=False,
              include_num_input_tokens_seen="no"),
    _honoured(ALL, "`eval_every`", eval_strategy="no", eval_steps=float, eval_delay=0, eval_on_start=False),
    _older(ALL, "eval_strategy", evaluation_strategy=str),
    _honoured(SFT, "`eval_loss` is the mean over batches of this size.", per_device_eval_batch_size=8),
    _honoured(ALL, "`save_every`", save_strategy="steps", save_steps=500),
    _setting(ALL, "keep_checkpoints", save_total_limit=int),
    _honoured(ALL, "In GRPO, `reward` stands in for the held-out `loss`.", load_best_model_at_end=False,
              metric_for_best_model=str, greater_is_better=bool),
    _honoured(ALL, "`trackers`. A script gets transformers' own integrations.", report_to="none",
              run_name=str, project="huggingface", trackio_space_id=str, trackio_bucket_id=str,
              trackio_static_space_id=str, logging_dir=str),
    _honoured(ALL, "`display: plain`", disable_tqdm=bool),
    _honoured(ALL, "The model is uploaded when training ends, and by `save_model`.", push_to_hub=False,
              hub_model_id=str, hub_token=str, hub_private_repo=bool, hub_revision=str),
    _older(ALL, "hub_model_id", push_to_hub_model_id=str),
    _older(ALL, "hub_token", push_to_hub_token=str),
    _honoured(ALL, "They are there for your script to read.", do_train=False, do_eval=False, do_predict=False,
              resume_from_checkpoint=str),

    _setting(GRPO, "group_size", num_generations=8),
    _setting(GRPO, "max_new_tokens", max_completion_length=512),
    _honoured(GRPO + DPO, "A longer prompt loses its start.", max_prompt_length=int),
    _setting(GRPO, "temperature", temperature=1.0),
    _setting(GRPO, "top_p", top_p=1.0),
    _setting(GRPO, "top_k", top_k=0),
    _honoured(GRPO, "Use `temperature`, `top_p`, `top_k` and `max_new_tokens` in it.",
              generation_kwargs=dict),
    _honoured(GRPO, "`minibatches`. Make a generation batch a whole number of optimizer steps.",
              generation_batch_size=int, steps_per_generation=int),
    _setting(GRPO, "updates_per_rollout", num_iterations=1),
    _honoured(GRPO, "`false` keeps the rows in order.", shuffle_dataset=True),
    _honoured(GRPO, "The `weight` of each reward.", reward_weights=list[float]),
    _honoured(GRPO, "`scale_rewards`", scale_rewards="group"),
    _honoured(GRPO, "`loss`. Use `dapo`, `grpo`, `dr_grpo`, `bnpo`, `luspo`, `cispo`, `sapo` or `vespo`.",
              loss_type="dapo"),
    _honoured(GRPO, "The options of `loss`.", delta=float, sapo_temperature_pos=1.0,
              sapo_temperature_neg=1.05, vespo_k_pos=2.0, vespo_lambda_pos=3.0, vespo_k_neg=3.0,
              vespo_lambda_neg=2.0),
    _setting(GRPO, "beta", beta=0.0),
    _setting(GRPO, "clip_low", epsilon=0.2),
    _setting(GRPO, "clip_high", epsilon_high=float),
    _setting(GRPO, "ratio", importance_sampling_level="token"),
    _setting(GRPO, "mask_truncated", mask_truncated_completions=False),
    _honoured(GRPO, "`entropy_bonus`. Use it with a loss that averages over tokens, such as `dapo`.",
              entropy_coef=0.0),
    _honoured(GRPO, "`environment.max_turns`, less one.", max_tool_calling_iterations=int),

    _setting(DPO + SFT, "max_length", max_length=1024),
    _older(DPO + SFT, "max_length", max_seq_length=int),
    _honoured(DPO + SFT, "Which end of a long row is kept.", truncation_mode="keep_start"),
    _setting(DPO, "beta", beta=0.1),
    _honoured(DPO, "`loss`. Use any of TRL's, such as `sigmoid`, or a list of them.", loss_type=["sigmoid"],
              loss_weights=list[float], discopop_tau=0.05),
    _honoured(DPO, "`label_smoothing`. As in TRL, only `robust`, `exo_pair`, `udpo` and the `aot` losses "
              "read it. Do not combine those with `sigmoid`.", label_smoothing=0.0),
    _setting(DPO, "sft_weight", rpo_alpha=float),
    _honoured(DPO, "A longer reply loses its end.", max_completion_length=int),
    _older(DPO, "max_completion_length", max_target_length=int),
    _honoured(DPO, "As `model_init_kwargs`, for a `ref_model` that is named.", ref_model_init_kwargs=dict),
    _honoured(SFT, "`loss`. Use `nll` or `dft`.", loss_type="nll"),
    _setting(SFT, "data.columns.text", dataset_text_field="text"),
    _honoured(SFT, "Which tokens are trained. `assistant_only_loss` needs no markup in the template.",
              completion_only_loss=bool, assistant_only_loss=False),
    _honoured(SFT, "A batch then counts packed rows, as in TRL.", packing=False, packing_strategy="bfd",
              eval_packing=bool),
    _honoured(SFT, "The rows are shuffled before they are packed or taken in order.", shuffle_dataset=False),
    _honoured(SFT, "Use `skip_prepare_dataset`, `add_special_tokens` and `append_concat_token` in it.",
              dataset_kwargs=dict),
    _honoured(SFT, "It is set on the tokenizer.", eos_token=str),
    _honoured(SFT, "Use a `.jinja` file. To copy another model's template and tokens, call TRL's "
              "`clone_chat_template` first.", chat_template_path=str),

    _on_trainer("not needed", ALL, "Dropout is always off.", "lora_dropout"),
    _not_needed(GRPO, "Dropout is always off.", disable_dropout=False),
    _not_needed(DPO, "Dropout is always off.", disable_dropout=True),
    _not_needed(ALL, "Burnish fits a step to the memory by itself.", gradient_checkpointing=bool,
                gradient_checkpointing_kwargs=dict, activation_checkpointing=bool,
                activation_checkpointing_kwargs=dict, activation_offloading=False, auto_find_batch_size=False,
                torch_empty_cache_steps=int, eval_accumulation_steps=int, use_cache=False),
    _not_needed(GRPO + DPO, "Burnish fits a step to the memory by itself.", per_device_eval_batch_size=8),
    _not_needed(ALL, "Burnish has its own kernels.", torch_compile=False, torch_compile_backend=str,
                torch_compile_mode=str, use_liger_kernel=False, liger_kernel_config=dict, use_liger=False,
                use_liger_loss=False, tf32=bool, bf16_full_eval=False, fp16_full_eval=False,
                fp16_opt_level="O1", fp16_backend="auto", half_precision_backend="auto", use_mps_device=False,
                cast_lm_head_to_fp32=False, full_determinism=False, use_logits_to_keep=False,
                use_num_logits_to_keep=False),
    _not_needed(ALL, "Nothing is padded.", padding_free=False, pad_to_multiple_of="auto", pad_token=str,
                padding_value=int, label_pad_token_id=-100, group_by_length=False,
                length_column_name="length"),
    _not_needed(GRPO, "Nothing is padded.", train_sampling_strategy="random"),
    _not_needed(ALL, "Burnish reads the rows by itself.", dataloader_num_workers=0,
                dataloader_pin_memory=True, dataloader_persistent_workers=False,
                dataloader_prefetch_factor=int, dataloader_in_order=True,
                dataloader_multiprocessing_context=str, dataset_num_proc=int, dataset_batch_size=1000,
                num_of_sequences=1024, chars_per_token=3.6, infinite=bool, label_names=list[str]),
    _not_needed(GRPO, "Burnish reads the rows by itself.", remove_unused_columns=False),
    _not_needed(DPO + SFT, "Burnish reads the rows by itself.", remove_unused_columns=True),
    _not_needed(ALL, "Burnish spreads a step over the ranks by itself.", deepspeed=str, fsdp=str,
                fsdp_config=dict, parallelism_config=str, accelerator_config=dict, local_rank=-1,
                ddp_backend=str, ddp_timeout=1800, ddp_find_unused_parameters=bool, ddp_bucket_cap_mb=int,
                ddp_broadcast_buffers=bool, ddp_static_graph=bool, average_tokens_across_devices=True,
                ds3_gather_for_generation=True, log_on_each_node=True, save_on_each_node=False),
    _not_needed(ALL, "A checkpoint always has all that an exact resume needs, and nothing is overwritten.",
                save_only_model=False, save_safetensors=True, overwrite_output_dir=False,
                enable_jit_checkpoint=False, restore_callback_states_from_checkpoint=False),
    _not_needed(ALL, "Older switches for kernels and sharding.", torchdynamo=str, use_ipex=False,
                jit_mode_eval=False, dispatch_batches=bool, fsdp_min_num_params=0, sharded_ddp=str, tp_size=0,
                fsdp_transformer_layer_cls_to_wrap=str, base_model_attribute_name="model"),
    _not_needed(ALL, "Checkpoints are not uploaded.", hub_strategy="every_save", hub_always_push=False),
    _not_needed(ALL, "Burnish has its own logs and measures.", log_level="passive",
                log_level_replica="warning", logging_nan_inf_filter=True, debug="", skip_memory_metrics=True,
                include_tokens_per_second=False, prediction_loss_only=False, eval_do_concat_batches=True,
                eval_use_gather_object=False, include_for_metrics=list[str], include_inputs_for_metrics=False,
                batch_eval_metrics=False, generate_during_eval=False),
    _not_needed(GRPO, "Burnish has its own sampler.", use_vllm=False, vllm_mode="colocate",
                vllm_model_impl="vllm", vllm_enable_sleep_mode=False, vllm_server_base_url=str,
                vllm_server_host="0.0.0.0", vllm_server_port=8000, vllm_server_timeout=240.0,
                vllm_group_port=51216, vllm_gpu_memory_utilization=0.3, vllm_max_model_length=int,
                vllm_max_model_len=int, vllm_tensor_parallel_size=1, vllm_device="auto", vllm_dtype="auto",
                vllm_enable_prefix_caching=bool, vllm_importance_sampling_correction=True,
                vllm_importance_sampling_mode="sequence_mask", vllm_importance_sampling_clip_max=3.0,
                vllm_importance_sampling_clip_min=float, vllm_importance_sampling_cap=float,
                cache_implementation=str, use_transformers_paged=False,
                use_transformers_continuous_batching=False, transformers_continuous_batching_config=dict),
    _not_needed(GRPO, "Every completion is in `samples.jsonl`.", log_completions=False, log_multimodal=True,
                num_completions_to_print=int, log_unique_prompts=False, wandb_log_unique_prompts=False,
                log_completions_hub_repo=str),
    _not_needed(GRPO, "Each held-out prompt gets one greedy answer.", num_generations_eval=int),
    _not_needed(DPO, "The reference scores each pair once.", precompute_ref_log_probs=False,
                precompute_ref_batch_size=int, force_use_ref_model=False),
    _not_needed(GRPO + DPO, "Only a refused argument reads these.", ref_model_mixup_alpha=0.6,
                ref_model_sync_steps=512),
    _not_needed(GRPO, "Only a refused argument reads these.", entropy_coef_min=0.0, entropy_coef_max=1.0,
                entropy_coef_delta=0.005, entropy_target=0.2),
    _not_needed(DPO, "Only a refused argument reads this.", f_alpha_divergence_coef=0.5),

    _on_trainer("refused", ALL, "Set `optim`, `learning_rate` and `lr_scheduler_type`.",
                "optimizers optimizer_cls_and_kwargs"),
    _on_trainer("refused", ALL, "Burnish never holds all the logits. Use `eval_mean_token_accuracy`, or "
                "measure the model in a callback's `on_evaluate`.",
                "compute_metrics preprocess_logits_for_metrics"),
    _on_trainer("refused", ALL, _OWN_LOSS, "compute_loss_func"),
    _on_trainer("refused", ALL, "Pass `model`.", "model_init"),
    _on_trainer("refused", GRPO + DPO, "Change the rows with `map` first.", "data_collator"),
    _on_trainer("refused", GRPO,
                "Use `tools` or `environment_factory`, or write the loop with `burnish.Learner`.",
                "rollout_func"),
    _refused(ALL, "Use AdamW with `adam_beta1`, `adam_beta2` and `adam_epsilon`.", optim_args=str,
             optim_target_modules=list[str], adafactor=False),
    _refused(ALL, "Leave it out. Against overfitting, use `weight_decay` or fewer epochs.",
             neftune_noise_alpha=float, label_smoothing_factor=0.0),
    _refused(ALL, "A resume is exact. To begin the data again, load the checkpoint as `model`.",
             ignore_data_skip=False),
    _refused(ALL, "Set it to 0. Burnish adds no load-balancing loss, and logs the balance.",
             router_aux_loss_coef=float),
    _refused(ALL, "Set `per_device_train_batch_size`.", split_batches=bool, per_gpu_train_batch_size=int),
    _refused(ALL, "Put it in `hub_model_id`.", push_to_hub_organization=str),
    _refused(GRPO + DPO, "The reference stays fixed. To move it, train again from the result.",
             sync_ref_model=False),
    _refused(GRPO, "Use `top_p` or `top_k`.", min_p=float),
    _refused(GRPO, "Use a reward that penalises repetition.", repetition_penalty=1.0),
    _refused(GRPO, "Use a reward for the format.", vllm_structured_outputs_regex=str,
             vllm_guided_decoding_regex=str),
    _refused(GRPO, "Use `reward_weights` to bring the rewards to one scale.",
             multi_objective_aggregation="sum_then_normalize"),
    _refused(GRPO, "Use a fixed `entropy_coef`.", use_adaptive_entropy=False),
    _refused(GRPO, _OWN_LOSS, top_entropy_quantile=1.0, off_policy_mask_threshold=float,
             use_bias_correction_kl=True),
    _refused(DPO, _OWN_LOSS, f_divergence_type="reverse_kl", reference_free=False),
    _refused(DPO, "Against a bias for length, use the loss `sigmoid_norm`.", ld_alpha=float),
    _refused(DPO, "Leave it out, and every pair weighs the same.", use_weighting=False),
    _refused(DPO, "Load one adapter. The reference is that adapter as training found it.",
             model_adapter_name=str, ref_adapter_name=str),
    _refused(DPO, "Give the rows a `tools` column.", tools=list[str]),
    _refused(DPO, "Use a causal language model.", is_encoder_decoder=bool),
]
# fmt: on

# What a subclass may have overridden in TRL's trainers, beside the methods of transformers' own.
TRAINER_METHODS = frozenset(
    """_calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
    _get_eval_sampler _get_per_token_logps _get_per_token_logps_and_entropies _get_tool_suffix_ids
    _log_completion_extra _log_metric _move_model_to_vllm _precompute_ref_logps _prepare_dataset
    _prepare_non_packed_dataloader _prepare_packed_dataloader _reject_skip_prepare_without_labels
    _send_telemetry _tokenize_prompts _tool_call_loop build_tokenized_answer compute_liger_loss
    compute_ref_log_probs compute_reference_log_probs concatenated_forward concatenated_inputs dpo_loss
    get_batch_logps get_batch_loss_metrics get_gamma_weights get_high_entropy_mask get_off_policy_mask
    null_ref_context process_row store_metrics tokenize_row""".split()  # noqa: SIM905
)


@cache
def arguments(method: str) -> dict[str, Entry]:
    return {name: entry for entry in TABLE if method in entry.methods for name in entry.defaults}
