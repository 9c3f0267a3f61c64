# GRPO on one verifiable reward: the right answer to a GSM8K problem. For one GPU.
#
# The run that this follows made no progress in 50 steps of 8 completions, and its KL began at 0.72, so its
# reference was not its starting policy. Here the reference always is, and KL starts at 0.
# "known" marks what its log shows, "fix" what puts a fault right, and the rest is our choice.
method: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  eval: {hub: openai/gsm8k, config: main, split: test}  # fix
  max_eval_rows: 500
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
output: runs/grpo-rlvr

steps: 300            # fix: it was 50
prompts_per_step: 16  # fix: one group a step is mostly noise
group_size: 8
max_new_tokens: 512
log_every: 5          # known
eval_every: 50

beta: 0.05            # known
rewards:
  - {use: math, name: rlvr_reward}
lora: {rank: 16, alpha: 32}
optimizer: {lr: 2e-5, schedule: linear, warmup: 10}
