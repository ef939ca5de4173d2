# Llama 3.1 8B at 128k tokens on two nodes of eight H100s. Each node is a stage, and its GPUs share the tokens.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: train.jsonl
  max_length: 131072
train:
  batch_size: 32
  microbatch_tokens: 131072
  recompute: full
optimizer:
  learning_rate: 1e-5
mesh:
  pipeline: 2
  context: 8
checkpoint:
  every: 100
output_dir: runs/llama3-8b-128k
