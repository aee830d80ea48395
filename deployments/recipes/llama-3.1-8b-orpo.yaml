# ORPO of every weight on UltraFeedback's pairs, sized for a v6e-16.
# The model is gated: set HF_TOKEN. docs/tpu.md has the `compute` keys.
name: llama-3.1-8b-orpo
method: orpo
model:
  source: meta-llama/Llama-3.1-8B-Instruct
orpo: {beta: 0.12}
data:
  train: [{source: trl-lib/ultrafeedback_binarized, split: train}]
  eval: [{source: trl-lib/ultrafeedback_binarized, split: test}]
  max_length: 2048
  max_prompt_length: 1024
train:
  batch_size: 16
  learning_rate: 5.0e-6
  schedule: linear
  warmup_steps: 20
  remat: full
  save_every: 200
compute:
  mesh: {fsdp: -1}
