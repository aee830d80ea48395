# English to French on a million pairs of WMT14, sized for a v5e-8. docs/tpu.md has the `compute` keys.
name: t5-large-wmt14
model:
  source: google-t5/t5-large
data:
  train:
    - source: wmt/wmt14
      config: fr-en
      split: "train[:1000000]"
      languages: [en, fr]
      template: {prompt: "translate English to French: {en}"}
  eval:
    - source: wmt/wmt14
      config: fr-en
      split: validation
      languages: [en, fr]
      template: {prompt: "translate English to French: {en}"}
  max_length: 512
train:
  batch_size: 32
  learning_rate: 1.0e-4
  schedule: linear
  warmup_steps: 200
  remat: full
compute:
  mesh: {fsdp: -1}
evaluate:
  metrics: [bleu, chrf]
  prompts: ["translate English to French: The committee will meet again on Tuesday."]
