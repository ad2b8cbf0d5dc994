about: >
  The thinker of Qwen3-Omni-30B-A3B learns from text prompts with LoRA, on four H200s. The built-in
  questions only prove the set-up: give your own data.train, data.eval and rewards. docs/scaling.md has
  layouts that train every weight.

steps: 200
device: cuda
placement:
  gpu_gib: 139
model:
  path: Qwen/Qwen3-Omni-30B-A3B-Instruct
data:
  train: qwen3-omni-thinker/train.jsonl
  eval: qwen3-omni-thinker/eval.jsonl
rollout:
  prompts: 32
  group: 8
  max_length: 512
engine:
  replicas: 4
rewards:
  - kind: exact_match
train:
  lr: 1.0e-5
  lora:
    rank: 32
  recompute: true
  parallel:
    expert: 4
