# GRPO on GSM8K's arithmetic problems, sized for a v6e-16.
# The model is gated: set HF_TOKEN. docs/tpu.md has the `compute` keys.
name: llama-3.1-8b-gsm8k-grpo
method: grpo
model:
  source: meta-llama/Llama-3.1-8B-Instruct
data:
  train:
    - &problems
      source: openai/gsm8k
      config: main
      split: train
      template: {system: "Reason inside <think></think>, then give only the final number inside <answer></answer>."}
  eval: [{<<: *problems, split: test}]
  max_length: 1024
  max_completion_length: 512
grpo:
  rewards:
    - {builtin: gsm8k, weight: 2}
    - {builtin: xml_format, weight: 0.5}
    - {builtin: xml_tags, weight: 0.125}
  group_size: 4
  beta: 0.04
  temperature: 0.7
train:
  batch_size: 16
  learning_rate: 1.0e-6
  schedule: linear
  remat: full
  save_every: 50
compute:
  mesh: {fsdp: 4, tp: 4}
