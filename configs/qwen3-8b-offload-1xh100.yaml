# Qwen3-8B with every weight on one H100. The master weights and AdamW's moments take 92 GiB of the host.
model:
  name: Qwen/Qwen3-8B
data:
  train: train.jsonl
  max_length: 4096
train:
  batch_size: 64
  microbatch_tokens: 4096
  offload: optimizer
optimizer:
  learning_rate: 1e-5
checkpoint:
  every: 200
output_dir: runs/qwen3-8b-offload
