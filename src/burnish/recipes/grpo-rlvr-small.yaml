# grpo-rlvr for two cores: word problems, one verifiable reward, and a KL term.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.word_problems:train
  eval: burnish.recipes.word_problems:held_out
output: runs/grpo-rlvr-small

steps: 30
prompts_per_step: 4
group_size: 8
max_new_tokens: 40
log_every: 5

beta: 0.05
rewards:
  - {use: "burnish.recipes.word_problems:correct", name: rlvr_reward}  # finished, and its last number is right
optimizer: {lr: 3e-4, schedule: linear}
