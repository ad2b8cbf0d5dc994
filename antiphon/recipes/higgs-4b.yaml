about: >
  Higgs Audio v3 4B learns to say its text so that Whisper hears it right, on one H200. The built-in
  sentences only prove the set-up: give your own as data.train and data.eval.

steps: 200
device: cuda
placement:
  gpu_gib: 139
model:
  path: bosonai/higgs-audio-v3-tts-4b
data:
  train: higgs-4b/train.jsonl
  eval: higgs-4b/eval.jsonl
rollout:
  prompts: 16
  group: 8
  max_length: 407  # 16 s at 25 frames a second, and 7 rows of delay
rewards:
  - kind: whisper
    model: openai/whisper-large-v3-turbo
train:
  lr: 1.0e-6
  tokens_per_microbatch: 8192
