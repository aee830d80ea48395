# LoRA on images of formulas, in the text model and its tower, sized for a v5e-8. docs/tpu.md has the `compute` keys.
name: gemma-4-e4b-formulas
model:
  source: google/gemma-4-E4B-it
  lora: {rank: 16, alpha: 32}
  vision: trained
data:
  train:
    - source: unsloth/LaTeX_OCR
      split: "train[:10000]"
      template: {prompt: Write this formula in LaTeX., completion: "{text}"}
  max_length: 2048
  max_image_tokens: 280
train:
  batch_size: 8
  learning_rate: 1.0e-4
  warmup_ratio: 0.03
evaluate:
  metrics: [exact_match, chrf]
  max_new_tokens: 256
