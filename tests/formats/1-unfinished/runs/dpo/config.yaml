method: dpo
model: /tmp/project/model
data:
  train: /tmp/project/rows.jsonl
  eval: null
  eval_split: 2.0
  max_eval_rows: 200
  columns: {}
  prompt_template: null
  system_prompt: null
  chat: null
output: /tmp/project/runs/dpo
seed: 0
steps: 4
epochs: null
lora:
  rank: 2
  alpha: 4
  targets: null
  tokens: null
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
sft_first: null
loss: robust
beta: 0.1
batch_size: 3
max_length: 1024
label_smoothing: 0.1
sft_weight: 0.0
eval_every: null
log_every: 1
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
  data: 1ad19ad5e3dfd6a7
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
