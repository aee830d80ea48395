# A short SFT shows a small model how to call a tool. lockers-grpo goes on from it. It runs on a laptop's CPU.
# The data is made up: model-written questions, with calls that are drawn at random.
name: lockers-sft
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  train: [{source: ../data/lockers.demonstrations.jsonl}]
  eval: []
  chat_template: chatml
  max_length: 256
train:
  batch_size: 2
  epochs: 2
  learning_rate: 2.0e-3
