# Qwen3-8B on one node of eight H100s, with weights, gradients and optimizer state sharded over all of them.
# jengine train configs/qwen3-8b-8xh100.yaml data.train=chats.jsonl
model:
  name: Qwen/Qwen3-8B
  dtype: bfloat16
data:
  train: train.jsonl
  max_length: 8192
train:
  epochs: 2
  batch_size: 256
  microbatch_tokens: 8192
  recompute: selective
optimizer:
  learning_rate: 1e-5
  weight_decay: 0.1
mesh:
  data: 8
checkpoint:
  every: 500
output_dir: runs/qwen3-8b
