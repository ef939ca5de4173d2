# Gemma 4 26B-A4B with LoRA on eight H100s, experts included, on chats with or without images.
model:
  name: google/gemma-4-26B-A4B-it
  lora:
    rank: 16
    alpha: 32
    experts: true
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
output_dir: runs/gemma4-26b-a4b
