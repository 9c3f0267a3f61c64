method: sft
model: /tmp/project/model
data:
  train: /tmp/project/rows.csv
  eval: null
  eval_split: 2.0
  max_eval_rows: 200
  columns: {}
  prompt_template: null
  system_prompt: Be brief.
  chat: null
output: /tmp/project/runs/sft
seed: 0
steps: 4
epochs: null
lora: null
optimizer:
  lr: 0.003
  schedule: linear
  warmup: 0
  min_lr_ratio: 0
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0
  max_grad_norm: 1.0
batch_size: 3
max_length: 1024
eval_every: null
log_every: 3
save_every: 50
keep_checkpoints: 2
max_wasted_steps: 20
trackers: []
display: none
device: cpu
dtype: auto
engine:
  fast: true
  matmul: auto
  tokens_per_pass: null
  decode_rows: null
  checkpointing: auto
  sampler_copy: auto
  graphs: true
run:
  format: 1
  versions:
    burnish: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    peft: 0.22.0
  data: 4dc0d2286b7e0224
  steps: 4
  weights: 85f96a790a300217
  stop_ids:
  - 2
  - 4
  chat: true
  eval_split: 2.0
  device: cpu
  ranks: 1
  dtype: float32
  path: fast
  matmul: onednn
  graphs: false
  tokens_per_pass: 1024
  decode_rows: 64
  sampler_copy: true
