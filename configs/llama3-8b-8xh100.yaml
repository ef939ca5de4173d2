# Llama 3.1 8B at 8k tokens on one node of eight H100s.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 256
  microbatch_tokens: 8192
optimizer:
  learning_rate: 1e-5
mesh:
  data: 8
checkpoint:
  every: 500
output_dir: runs/llama3-8b
