# GRPO with a language model as the judge, over the OpenAI API. For one GPU, with OPENAI_API_KEY set.
#
# It makes about 23,000 paid requests. For a server of your own, give the judge a base_url and its model.
# In the run that this follows, every completion was cut off at 512 tokens, 45% of groups were tied, and
# the rate jumped when 70 steps were extended to 700.
# "known" marks what its log shows, "fix" what puts a fault right, and the rest is our choice.
method: grpo
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {hub: databricks/databricks-dolly-15k}
  eval_split: 200  # fix
output: runs/grpo-judge

steps: 700            # known. fix: stated from the start, so the rate never jumps
prompts_per_step: 4   # known
group_size: 8         # known
max_new_tokens: 1024  # fix: it was 512
save_every: 10        # known
eval_every: 175

beta: 0.01            # known
rewards:
  - use: judge
    name: oai_reward_function
    model: gpt-4.1-mini
    reference: response  # the column that holds a person's answer
    scale: [0, 100]      # fix: a fine scale, with parts to add up, ties less often
    rubric: |
      Give up to 50 points for being correct, judged against the reference where it applies.
      Give up to 30 for doing all that the prompt asks, and up to 20 for being clear without padding.
      Length earns nothing by itself. A response that breaks off gets at most 30 in all.
      Give your reasons in two or three sentences.
  - overlong  # fix: a growing penalty in the last fifth of max_new_tokens
lora: {rank: 16, alpha: 32}
optimizer: {lr: 5e-5, schedule: linear}  # known
