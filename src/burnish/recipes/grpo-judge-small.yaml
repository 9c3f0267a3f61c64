# grpo-judge for two cores: a 360M judge in the same process teaches a 135M model to answer cheerfully.
#
# A judge this small needs a question that it can answer at a glance, such as a reply's mood.
# For a served judge, add rewards.0.local=false rewards.0.base_url=URL rewards.0.model=NAME.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.mishaps:train
  eval: burnish.recipes.mishaps:held_out
output: runs/grpo-judge-small

steps: 16
prompts_per_step: 4
group_size: 8
max_new_tokens: 32

beta: 0.01
rewards:
  - use: judge
    name: oai_reward_function
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    local: true
    scale: [1, 5]
    rubric: How positive is the response? 5 is happy and positive, and 1 is sad or negative.
  - {use: overlong, weight: 0.05}
  - use: reward_model  # a sentiment classifier. It is only watched, to show whether the judge is right
    name: positive
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    weight: 0
task_reward: positive
optimizer: {lr: 3.5e-4, schedule: linear}
