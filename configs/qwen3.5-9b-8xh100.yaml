# Qwen3.5-9B on eight H100s, on chats with or without images. The deltanet extra has its fast kernels.
model:
  name: Qwen/Qwen3.5-9B
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 1e-5
mesh:
  data: 8
checkpoint:
  every: 200
output_dir: runs/qwen3.5-9b
