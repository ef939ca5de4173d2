# Qwen3-8B with every weight on samples of 2M tokens, on eight H100s. The layers' inputs take 576 GiB of the host.
model:
  name: Qwen/Qwen3-8B
  overrides:
    rope_scaling: {rope_type: yarn, factor: 64.0, original_max_position_embeddings: 32768}
data:
  train: train.jsonl
  max_length: 2097152
train:
  batch_size: 1
  microbatch_tokens: 2097152
  packing: false
  recompute: full
  offload: activations
optimizer:
  learning_rate: 1e-5
mesh:
  context: 8
checkpoint:
  every: 20
output_dir: runs/qwen3-8b-2m
