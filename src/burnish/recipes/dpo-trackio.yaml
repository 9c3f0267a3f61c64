# DPO on chat preferences, with held-out pairs and no pair seen twice. For one GPU.
#
# The run that this follows went over its 10,000 pairs 1.6 times with nothing held out. Its loss fell as
# the second epoch began, which is memory and not learning, and its chosen replies became less likely.
# "known" marks what its log shows, "fix" what puts a fault right, and the rest is our choice.
method: dpo
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}  # fix: more pairs than are drawn
  eval: {hub: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}    # fix
  max_eval_rows: 500
output: runs/dpo-trackio

steps: 1000      # known
batch_size: 16   # known
log_every: 50    # known
eval_every: 100  # fix
save_every: 100
max_length: 1024

beta: 0.1
sft_weight: 0.2  # fix: keeps the chosen replies likely
lora: {rank: 16, alpha: 32}
optimizer: {lr: 1e-5, schedule: linear, warmup: 0.1}  # the log's rate rounds to 0, so it is unknown
