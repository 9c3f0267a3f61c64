# dpo-trackio for two cores: a 135M model learns to prefer the sum that a story asks for.
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.worked_problems:pairs
  eval: burnish.recipes.worked_problems:held_out_pairs
output: runs/dpo-trackio-small

steps: 40  # 640 of the 1,000 pairs, so none is seen twice
batch_size: 16
log_every: 5
eval_every: 20

beta: 0.1
sft_weight: 0.2  # keeps the chosen replies likely
optimizer: {lr: 2e-4, schedule: linear}
