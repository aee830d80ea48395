# GRPO with LoRA on episodes with a tool, sized for a v6e-8. docs/tpu.md has the `compute` keys.
# The lockers stand in for your own environment and data: see docs/agents.md.
name: qwen3.5-9b-agent
method: grpo
model:
  source: Qwen/Qwen3.5-9B
  lora: {rank: 16, alpha: 32}
data:
  train: [{source: ../data/lockers.train.jsonl}]
  eval: [{source: ../data/lockers.eval.jsonl}]
  max_length: 2048
  max_completion_length: 1536
grpo:
  environment: ../environments/lockers.py:Lockers
  rewards: [../environments/lockers.py:names_the_thing]
  max_turns: 8
  group_size: 4
  resample: 1
train:
  batch_size: 16
  learning_rate: 1.0e-5
