about: >
  A tiny Higgs-architecture model learns to say two-word prompts, judged by Whisper. Its base is
  weakened on purpose: half the words in the warm start's recordings are the wrong one. Listen to
  it before and after, in the run folder's report.html or under its eval/.

steps: 50
model:
  path: speech/model
  random_weights: true
data:
  train: speech/train.jsonl
  eval: speech/eval.jsonl
sft:
  data: speech/codes.jsonl
  steps: 450
  batch: 12
  lr: 3.0e-3
  schedule: cosine
  warmup_steps: 20
rollout:
  prompts: 6
  group: 4
  max_length: 32
rewards:
  - kind: whisper
    model: openai/whisper-tiny
    window: 6
train:
  lr: 3.0e-4
  schedule: linear
  warmup_steps: 5
eval:
  every: 50
  samples: 4
