# GLM-4.7-Flash with LoRA on eight H100s.
model:
  name: zai-org/GLM-4.7-Flash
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
output_dir: runs/glm4.7-flash-lora
