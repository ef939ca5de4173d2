# Qwen3-Next-80B-A3B with LoRA on eight H100s. The deltanet extra has its fast kernels.
model:
  name: Qwen/Qwen3-Next-80B-A3B-Instruct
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
output_dir: runs/qwen3-next-80b-a3b
