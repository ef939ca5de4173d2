# Gemma 4 E4B with LoRA on one H100, on chats with or without images.
model:
  name: google/gemma-4-E4B-it
  lora:
    rank: 16
    alpha: 32
data:
  train: train.jsonl
  max_length: 4096
train:
  batch_size: 32
  microbatch_tokens: 4096
  recompute: selective
optimizer:
  learning_rate: 2e-4
checkpoint:
  every: 200
output_dir: runs/gemma4-e4b
