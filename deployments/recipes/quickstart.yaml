# Teaches a small chat model to turn a support message into a JSON ticket. It runs on a laptop's CPU.
# The data is made up: model-written sentences, combined at random and model-labelled.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: ../data/tickets.train.jsonl
