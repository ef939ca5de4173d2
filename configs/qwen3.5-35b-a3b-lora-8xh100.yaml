# Qwen3.5-35B-A3B with LoRA on eight H100s, experts included. The deltanet extra has its fast kernels.
# To train every weight, take two nodes and add: model.lora=null mesh.pipeline=2 optimizer.learning_rate=5e-6
model:
  name: Qwen/Qwen3.5-35B-A3B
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
output_dir: runs/qwen3.5-35b-a3b
