# Phi-4-mini on eight H100s. Samples of over 4,096 tokens take LongRoPE's long factors.
model:
  name: microsoft/Phi-4-mini-instruct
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
output_dir: runs/phi4-mini
