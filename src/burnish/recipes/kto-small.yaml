# Thumbs up and down, for two cores: a 135M model learns to prefer the sum that a story asks for.
method: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.worked_problems:labelled
  eval: burnish.recipes.worked_problems:held_out_labelled
output: runs/kto-small

steps: 40  # 640 of the 1,000 rows, so none is seen twice
batch_size: 16
log_every: 5

beta: 0.1
optimizer: {lr: 2e-4, schedule: linear}
