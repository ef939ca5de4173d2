# Nemotron 3 Nano 30B-A3B on two nodes of eight H100s. The deltanet extra has Mamba-2's fast kernels.
# For LoRA on one node, add: model.lora.rank=16 mesh.pipeline=1 optimizer.learning_rate=2e-4
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 5e-6
mesh:
  pipeline: 2
  expert: 8
  data: 1
checkpoint:
  every: 200
output_dir: runs/nemotron3-nano-30b-a3b
