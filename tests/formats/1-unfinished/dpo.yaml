method: dpo
output: runs/dpo
model: model
steps: 4
device: cpu
optimizer: {lr: 0.003, eps: 0.001}
data: {train: rows.jsonl, eval_split: 2}
lora: {rank: 2}
batch_size: 3
loss: robust
label_smoothing: 0.1
