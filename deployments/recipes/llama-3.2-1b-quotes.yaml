# LoRA on short quotations, sized for a v5e-8. The model is gated: set HF_TOKEN. docs/tpu.md has the `compute` keys.
name: llama-3.2-1b-quotes
model:
  source: meta-llama/Llama-3.2-1B
  lora: {rank: 256, alpha: 128, dropout: 0.05, targets: all-linear}
data:
  train:
    - source: Abirate/english_quotes
      template: "### Quote\n{quote}\n\n### Author\n{author}"
  max_length: 512
  packing: true
train:
  batch_size: 8
  epochs: 3
  optimizer: adafactor
  learning_rate: 1.0e-4
  warmup_steps: 5
compute:
  mesh: {fsdp: -1}
evaluate:
  prompts: ["### Quote\n"]
  max_new_tokens: 64
