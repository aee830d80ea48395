# Rejection sampling: a small model answers each question eight times, and trains on the answers that a grader passes.
# It runs on a laptop's CPU. The data is made up: model-written lists of words, combined at random and model-labelled.
name: animals-rejection
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train:
    - source: ../data/animal-questions.train.jsonl
      generate: {samples: 8, temperature: 0.8, max_new_tokens: 32, keep: [../graders/animals.py:names_the_animal]}
  eval: [{source: ../data/animal-questions.eval.jsonl}]
  max_length: 96
train:
  epochs: 2
evaluate:
  metrics: [../graders/animals.py:names_the_animal]
  max_new_tokens: 32
gate: {}
