# grpo-cosine for two cores: a 135M model learns to think briefly before it answers word problems.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.word_problems:train
  eval: burnish.recipes.word_problems:held_out
output: runs/grpo-cosine-small

# The model never writes <think> by itself, so the format reward would be dead. This shows it, on additions.
sft_first:
  data: {train: "burnish.recipes.worked_problems:thoughts"}
  steps: 12
  batch_size: 8
  optimizer: {lr: 6e-4}

steps: 30
prompts_per_step: 4
group_size: 6
max_new_tokens: 48

rewards:
  - {use: think_format, name: format_reward}
  - {use: cosine, name: cosine_scaled_reward, weight: 2}
  - {use: math, weight: 0}  # only watched: the accuracy
optimizer: {lr: 2e-4, schedule: cosine, warmup: 0.1, min_lr_ratio: 0.1}
