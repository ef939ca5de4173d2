# Qwen3-VL-30B-A3B on two nodes of eight H100s, laid out as qwen3-30b-a3b-16xh100.yaml is.
model:
  name: Qwen/Qwen3-VL-30B-A3B-Instruct
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 256
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 5e-6
mesh:
  pipeline: 2
  expert: 8
  data: 1
checkpoint:
  every: 200
output_dir: runs/qwen3-vl-30b-a3b
