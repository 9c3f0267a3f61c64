# grpo-env for two cores: a 135M model learns where to look when a ticket comes in.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: {use: sysadmin, max_turns: 2}  # one look and one repair
data: {max_eval_rows: 100}
output: runs/grpo-env-small

# The model knows none of the commands. This shows it repairs under tickets that say nothing.
sft_first:
  data: {train: "burnish.envs.sysadmin_novice:conversations"}
  steps: 40
  batch_size: 8
  optimizer: {lr: 1e-3}

steps: 25
prompts_per_step: 8
group_size: 8
max_new_tokens: 32

beta: 0.04
optimizer: {lr: 2e-4, schedule: cosine, warmup: 2}
