method: grpo
output: runs/grpo
model: model
data:
  train: rows.jsonl
  eval_split: 2
steps: 2
device: cpu
lora:
  rank: 2
optimizer:
  lr: 0.003
  eps: 0.001
  schedule: constant
eval_every: 2
rewards:
- rewards.py:vowels
prompts_per_step: 2
group_size: 4
max_new_tokens: 6
beta: 0.1
