about: >
  Stable Diffusion 3.5 Medium, rewarded by PickScore, on one GPU. It has not been run with real
  weights. The prompts only show the format: set data.train and data.eval.

steps: 1000
device: cuda
model:
  path: stabilityai/stable-diffusion-3.5-medium
data:
  train: scenes/train.jsonl
  eval: scenes/eval.jsonl
flow:
  height: 512
  width: 512
  guidance: 4.5
  batch: 8
rollout:
  prompts: 16
  group: 24
rewards:
  - kind: pickscore
objective:
  kl: 0.001
  max_gap: 3.0e-4
train:
  lora: {rank: 32, alpha: 64}
  lr: 3.0e-4
  weight_decay: 1.0e-4
  updates: 2
  recompute: true
checkpoint:
  every: 10
