model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout: {prompts: 4, group: 8, max_length: 16, replace_flat: 1}
rewards:
  - kind: python
    function: brevity.py:brevity
train: {lr: 2.0e-5}
steps: 20
