# For 8 GPUs of 80 GB, add: engine.replicas=4 train.parallel.data=4 flow.shard=true flow.short_edge=512
about: >
  MiniMax H3, from text to video with sound, rewarded by PickScore on 8 frames. It needs two GPUs of
  141 GB, and has not been run with real weights. The prompts only show the format.

steps: 200
device: cuda
model:
  path: MiniMaxAI/MiniMax-H3
data:
  train: scenes/train.jsonl
  eval: scenes/eval.jsonl
flow:
  aspect_ratio: "16:9"
  short_edge: 768
  seconds: 4
  eval_steps: 20
  batch: 1
  encode_on_cpu: true
rollout:
  prompts: 8
  group: 8
  timeout: 14400
engine:
  gpus: 1
rewards:
  - kind: pickscore
objective:
  # H3's early steps are so short that a wholly wrong velocity moves a log-probability by under 1e-3.
  max_gap: 2.0e-5
  max_gap_p99: 1.0e-4
refit:
  timeout: 600
train:
  lora: {rank: 64, alpha: 128}
  lr: 1.0e-4
  weight_decay: 1.0e-4
  updates: 2
  recompute: true
checkpoint:
  every: 2
