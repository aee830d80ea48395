# GRPO teaches a small model to look an answer up with a tool. It runs on a laptop's CPU, after lockers-sft:
# docs/agents.md has the commands. The data is made up: model-written questions.
name: lockers-grpo
method: grpo
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  train: [{source: ../data/lockers.train.jsonl}]
  eval: [{source: ../data/lockers.eval.jsonl}]
  chat_template: chatml
  max_length: 224
  max_completion_length: 64
grpo:
  environment: ../environments/lockers.py:Lockers
  rewards: [../environments/lockers.py:names_the_thing]
  max_turns: 2
  group_size: 4
train:
  batch_size: 4
  steps: 12
  learning_rate: 5.0e-4
  warmup_steps: 0
