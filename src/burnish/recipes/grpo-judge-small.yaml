# grpo-judge for two cores, with a small judge that it serves itself. It needs the extra 'serve'.
#
# That judge passes most wrong answers, so this shows the machinery, and makes the model worse.
# For a better judge, add rewards.0.serve=false rewards.0.base_url=URL rewards.0.model=NAME.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: burnish.recipes.word_problems:train
  eval: burnish.recipes.word_problems:held_out
  max_eval_rows: 50
output: runs/grpo-judge-small

steps: 12
prompts_per_step: 2
group_size: 8
max_new_tokens: 48

beta: 0.01
rewards:
  - use: judge
    name: oai_reward_function
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    serve: true
    concurrency: 1
    request: {max_tokens: 8}
    reference: answer
    scale: [0, 1]
    rubric: 1 if the response ends with the reference answer, and otherwise 0.
    examples:  # a model this small needs to be shown the form of a verdict
      - {prompt: "2 + 3?", reference: "5", response: "It is 5.", score: 1}
      - {prompt: "4 * 2?", reference: "8", response: "It is 6.", score: 0}
      - {prompt: "9 - 2?", reference: "7", response: "First, we need to", score: 0}
      - {prompt: "3 * 4?", reference: "12", response: "3 * 4 = 12", score: 1}
  - overlong
  - {use: math, weight: 0}  # only watched, to show whether the judge is right
optimizer: {lr: 3e-4, schedule: linear}
