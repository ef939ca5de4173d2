# Olmo 3 7B on eight H100s.
model:
  name: allenai/Olmo-3-7B-Instruct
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
output_dir: runs/olmo3-7b
