# Teaches a small model to log shop orders as JSON. Run it from the repository's root; it needs no GPU.
# `jengine init` writes the same run, with comments, into a folder of your own.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jengine/cli/starter/train.jsonl
  eval: jengine/cli/starter/eval.jsonl
train:
  steps: 30
  batch_size: 8
  eval_every: 10
optimizer:
  learning_rate: 1e-4
output_dir: runs/quickstart
