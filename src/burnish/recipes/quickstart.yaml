# Teaches a 135M model to answer one-step word problems briefly and correctly, in minutes on a CPU.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.word_problems:train
  eval: burnish.recipes.word_problems:held_out
output: runs/quickstart
steps: 25
save_every: 10

lora: {rank: 16, alpha: 32}
optimizer: {lr: 3.5e-4, schedule: linear}

prompts_per_step: 4
group_size: 8
max_new_tokens: 32
rewards:
  - burnish.recipes.word_problems:correct  # finished, and its last number is the answer
  - {use: "burnish.recipes.word_problems:finishes", weight: 0.2}
task_reward: correct  # the one that `burnish eval` judges the run by
