# LoRA on conversations, sized for a v5e-8. docs/tpu.md has the `compute` keys.
name: nemotron-3-nano-chat
model:
  source: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  lora: {rank: 16, alpha: 32}
data:
  train: [{source: trl-lib/Capybara, split: train}]
  eval: [{source: trl-lib/Capybara, split: test}]
  max_length: 2048
train:
  batch_size: 8
  learning_rate: 1.0e-4
  warmup_ratio: 0.03
