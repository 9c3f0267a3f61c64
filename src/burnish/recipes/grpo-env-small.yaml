# grpo-env for two cores: a 135M model learns where to look when a ticket comes in.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: {use: sysadmin, max_turns: 2}  # one look and one repair
data: {max_eval_rows: 100}
output: runs/grpo-env-small

# The model knows none of the commands. This shows it repairs under unrelated tickets.
sft_first:
  data: {train: "burnish.envs.sysadmin_novice:conversations"}
  steps: 40
  batch_size: 8
  optimizer: {lr: 1e-3}

steps: 30
prompts_per_step: 6
group_size: 4
max_new_tokens: 32

beta: 0.04
optimizer: {lr: 3e-4, schedule: cosine, warmup: 2}
