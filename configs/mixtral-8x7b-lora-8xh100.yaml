# Mixtral 8x7B with LoRA on eight H100s, each of which holds one expert of every layer.
model:
  name: mistralai/Mixtral-8x7B-Instruct-v0.1
  lora:
    rank: 16
    alpha: 32
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 2e-4
mesh:
  expert: 8
  data: 1
checkpoint:
  every: 200
output_dir: runs/mixtral-8x7b-lora
