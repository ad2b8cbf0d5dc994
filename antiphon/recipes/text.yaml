about: SmolLM2-135M-Instruct learns to reverse three words. Only the exact answer is rewarded.

steps: 40
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: text/train.jsonl
  eval: text/eval.jsonl
rollout:
  prompts: 4
  group: 8
  max_length: 6
rewards:
  - kind: exact_match
train:
  lr: 2.0e-5
  schedule: linear
  warmup_steps: 3
checkpoint:
  every: 40
eval:
  every: 20
  samples: 2
