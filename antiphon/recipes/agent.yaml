about: >
  A tiny model learns to answer with two tool calls, through an ordinary OpenAI client: find the
  room that a thing is in, then look at its colour. Its base is weakened on purpose: the warm
  start's demonstrations pass on the right word only three times in four.

steps: 50
model:
  path: agent/model
  random_weights: true
data:
  train: agent/train.jsonl
  eval: agent/eval.jsonl
sft:
  data: agent/demonstrations.parquet
  steps: 600
  batch: 16
  lr: 1.0e-3
  schedule: cosine
  warmup_steps: 10
agent:
  function: agent/house.py:solve
  max_turns: 4
rollout:
  prompts: 6
  group: 8
  max_length: 8
rewards:
  - kind: exact_match
train:
  lr: 1.5e-3  # With rollout.max_staleness use 4.0e-4, or so small a model can collapse.
  schedule: linear
  warmup_steps: 3
eval:
  every: 25
  samples: 2
