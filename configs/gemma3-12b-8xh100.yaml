# Gemma 3 12B on eight H100s, on chats with or without images.
model:
  name: google/gemma-3-12b-it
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
output_dir: runs/gemma3-12b
