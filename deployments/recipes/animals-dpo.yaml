# DPO teaches a small model to pick the animal among three words. It runs on a laptop's CPU.
# The data is made up: model-written lists of words, combined at random and model-labelled.
name: animals-dpo
method: dpo
model:
  source: distilbert/distilgpt2
  lora: {rank: 8, alpha: 16}
data:
  train: [{source: ../data/animals.train.jsonl}]
  eval: [{source: ../data/animals.eval.jsonl}]
  max_length: 16
  packing: false
train:
  batch_size: 16
  steps: 20
  learning_rate: 1.0e-3
  warmup_steps: 0
evaluate:
  metrics: [exact_match]
  max_new_tokens: 1
