# Every weight of the language model, on conversations without images, sized for a v5p-64.
# docs/tpu.md has the `compute` keys.
name: qwen2.5-vl-72b-capybara
model:
  source: Qwen/Qwen2.5-VL-72B-Instruct
  vision: frozen
data:
  train: [{source: trl-lib/Capybara, split: train}]
  eval: [{source: trl-lib/Capybara, split: test}]
  max_length: 4096
train:
  batch_size: 32
  learning_rate: 5.0e-6
  warmup_steps: 10
  remat: full
  save_every: 50
compute:
  mesh: {fsdp: -1}
