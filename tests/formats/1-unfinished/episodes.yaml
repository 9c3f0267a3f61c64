method: grpo
output: runs/episodes
model: model
steps: 4
device: cpu
optimizer: {lr: 0.003, eps: 0.001}
data: {train: rows.jsonl, eval_split: 2}
lora: {rank: 2}
eval_every: 2
rewards: [plugins.py:vowels]
environment: {use: "plugins.py:Echo", max_turns: 2}
prompts_per_step: 2
group_size: 3
max_new_tokens: 8
beta: 0.1
