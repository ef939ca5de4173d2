# Llama 3.1 70B at 8k tokens on eight nodes of eight H100s. Each node is a stage, so weights are gathered within it.
model:
  name: meta-llama/Llama-3.1-70B-Instruct
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 512
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 5e-6
mesh:
  pipeline: 8
  data: 8
checkpoint:
  every: 100
output_dir: runs/llama3-70b
