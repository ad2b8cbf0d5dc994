about: >
  A tiny model of MiniMax H3's own classes learns to make a clip of the colour asked for. Its base is
  weakened on purpose. The clips, in eval/, flicker and hiss: this shows the machinery, not H3.

steps: 30
model:
  path: video/model
data:
  train: video/prompts.jsonl
  eval: video/prompts.jsonl
flow:
  aspect_ratio: "1:1"
  short_edge: 32
  seconds: 0.9
  eval_steps: 10
rollout:
  prompts: 3
  group: 12
rewards:
  - kind: python
    function: video/rewards.py:colour
train:
  lora: 8
  lr: 5.0e-3
eval:
  every: 15
  samples: 4
