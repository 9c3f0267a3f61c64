method: dpo
output: runs/dpo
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
batch_size: 4
