# gpt-oss-20b with LoRA on one RTX 4090. Its experts stay in the checkpoint's MXFP4.
model:
  name: openai/gpt-oss-20b
  quantize: stored
  lora:
    rank: 16
    alpha: 32
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 16
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 2e-4
checkpoint:
  every: 200
output_dir: runs/gpt-oss-20b-lora
