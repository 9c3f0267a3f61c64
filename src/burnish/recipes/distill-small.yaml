# Distillation, for two cores. The teacher is the quickstart's model, so run `burnish train quickstart` first.
method: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: runs/quickstart
data:
  train: burnish.recipes.word_problems:train  # only the questions are used
  eval: burnish.recipes.word_problems:held_out
output: runs/distill-small

steps: 15
prompts_per_step: 16
max_new_tokens: 32

rewards: [burnish.recipes.word_problems:correct]  # it only measures the held-out rows
optimizer: {lr: 5e-4, schedule: linear}
