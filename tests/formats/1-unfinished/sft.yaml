method: sft
output: runs/sft
model: model
steps: 4
device: cpu
optimizer: {lr: 0.003, eps: 0.001}
data: {train: rows.csv, eval_split: 2, system_prompt: Be brief.}
lora: null
batch_size: 3
log_every: 3
