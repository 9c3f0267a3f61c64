# GRPO in an environment: an agent inspects and repairs a simulated Linux machine. For one GPU.
#
# In the run that this follows, one of four rewards varied on 3 of 75 steps, and with one group of 4 a step
# the rise in reward could not be told from noise. Each of sysadmin's four rewards can vary.
# "known" marks what its log shows, "fix" what puts a fault right, and the rest is our choice.
method: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
environment: {use: sysadmin, max_turns: 8}  # it makes its own tasks, and held-out ones, so there is no data
output: runs/grpo-env

steps: 100            # known
prompts_per_step: 16  # fix: it was 1
group_size: 4         # known
max_new_tokens: 1200  # known. It counts all of an episode's turns
save_every: 25        # known
eval_every: 25        # fix

beta: 0.04            # known
lora: {rank: 16, alpha: 32}
optimizer:
  lr: 3e-5          # fix: it was 5e-6
  schedule: cosine  # known
  warmup: 10        # known
