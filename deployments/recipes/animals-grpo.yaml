# GRPO teaches a small model to pick the animal among three words, from a reward alone. It runs on a laptop's CPU.
# The data is made up: model-written lists of words, combined at random and model-labelled.
name: animals-grpo
method: grpo
model:
  source: distilbert/distilgpt2
  lora: {rank: 8, alpha: 16}
data:
  train: [{source: ../data/animals.train.jsonl}]
  eval: [{source: ../data/animals.eval.jsonl}]
  max_length: 16
  max_completion_length: 1
grpo:
  rewards: [exact_match]
  group_size: 16
  top_k: 20
train:
  batch_size: 8
  steps: 12
  learning_rate: 1.0e-3
  warmup_steps: 0
evaluate:
  metrics: [exact_match]
  max_new_tokens: 1
