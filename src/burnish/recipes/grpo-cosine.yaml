# GRPO on competition mathematics, paying more for a right answer that takes fewer tokens. For one GPU.
#
# The run that this follows had a format reward of 0 on every step, and made no progress in its 20 steps.
# A template that writes <think> itself does that to most format rewards, but not to think_format.
# "known" marks what its log shows, "fix" what puts a fault right, and the rest is our choice.
method: grpo
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: {hub: knoveleng/open-rs}
  eval: {hub: HuggingFaceH4/MATH-500, split: test}  # fix
  prompt_template: "{problem}\nReason step by step, and put the final answer in \\boxed{}."
output: runs/grpo-cosine

steps: 400           # fix: it was 20
prompts_per_step: 4  # inferred from its epochs
group_size: 6
max_new_tokens: 3584
temperature: 0.7
eval_every: 100

rewards:
  - {use: think_format, name: format_reward}  # fix
  - {use: cosine, name: cosine_scaled_reward, weight: 2}  # known weight. fix: a short wrong answer costs most
  - {use: math, weight: 0}  # only watched: the accuracy
lora: {rank: 16, alpha: 32}
optimizer:
  lr: 2e-5           # fix: it was 2e-6, which hardly moves an adapter
  schedule: cosine   # known
  warmup: 0.1        # known
  min_lr_ratio: 0.1  # known
