# A reward model, for two cores: a 135M model learns to score the sum that a story asks for above another.
method: reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.worked_problems:pairs
  eval: burnish.recipes.worked_problems:held_out_pairs
output: runs/reward-small

steps: 40  # 640 of the 1,000 pairs, so none is seen twice
batch_size: 16
log_every: 5

center_rewards: 0.01
optimizer: {lr: 5e-4, schedule: linear}
