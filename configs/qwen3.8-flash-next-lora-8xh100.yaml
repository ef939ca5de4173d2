# Qwen3.8-Flash-Next, which has Qwen4's layers, with LoRA on eight H100s. The deltanet extra has its fast kernels.
# The expert axis also splits its table of n-grams, which has 51B of its 177B parameters.
model:
  name: Qwen/Qwen3.8-Flash-Next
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
output_dir: runs/qwen3.8-flash-next
