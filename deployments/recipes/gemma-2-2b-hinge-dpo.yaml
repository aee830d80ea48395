# DPO with the hinge loss, on a data set with column names of its own, sized for a v5e-8.
# The model is gated: set HF_TOKEN. docs/tpu.md has the `compute` keys.
name: gemma-2-2b-hinge-dpo
method: dpo
model:
  source: google/gemma-2-2b-it
dpo: {beta: 0.1, loss: hinge}
data:
  train:
    - source: argilla/ultrafeedback-binarized-preferences
      columns: {prompt: instruction, chosen: chosen_response, rejected: rejected_response}
  max_length: 1024
  max_prompt_length: 512
train:
  batch_size: 8
  learning_rate: 1.0e-6
  warmup_steps: 20
  remat: full
  save_every: 200
compute:
  mesh: {fsdp: -1}
