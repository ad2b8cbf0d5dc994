about: >
  A tiny SD3-architecture model learns to draw the digit that it is asked for, rewarded by a
  classifier. Its base is weakened on purpose: 60% of its training labels were random. In eval.jsonl,
  judge/reward is a second opinion with no weight in the reward. The pictures are in eval/.

steps: 80
model:
  path: image/model
data:
  train: image/prompts.jsonl
  # There are only ten digits, so what is held out is the noise that a picture starts from.
  eval: image/prompts.jsonl
flow:
  height: 8
  width: 8
  eval_steps: 20
rollout:
  prompts: 10
  group: 16
rewards:
  - kind: python
    function: image/rewards.py:classifier
  - kind: python
    function: image/rewards.py:judge
    weight: 0
objective:
  clip_low: 0.01
  clip_high: 0.01
train:
  lora: {rank: 8, alpha: 16}
  lr: 4.0e-3
  schedule: linear
  updates: 2
eval:
  every: 40
  samples: 16
checkpoint:
  every: 40
