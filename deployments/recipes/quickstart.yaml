# Teaches a small chat model to turn a support message into a JSON ticket. It runs on a laptop's CPU.
# The data is made up: model-written sentences, combined at random and model-labelled.
name: quickstart
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: [{source: ../data/tickets.train.jsonl}]
  eval: [{source: ../data/tickets.eval.jsonl}]
  max_length: 256
train:
  batch_size: 2
  learning_rate: 2.0e-3
  warmup_steps: 2
  save_every: 10
evaluate:
  prompts: ["Hi. The toaster I bought last week will not heat up. This is urgent!"]
  max_new_tokens: 40
