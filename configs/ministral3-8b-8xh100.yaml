# Ministral 3 8B on eight H100s, on text. Its FP8 weights are decoded, and the export copies its tower.
model:
  name: mistralai/Ministral-3-8B-Instruct-2512
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
optimizer:
  learning_rate: 1e-5
mesh:
  data: 8
checkpoint:
  every: 200
output_dir: runs/ministral3-8b
