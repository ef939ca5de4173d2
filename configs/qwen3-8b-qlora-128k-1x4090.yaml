# Qwen3-8B with QLoRA on samples of 128k tokens, on one RTX 4090. The layers' inputs take 36 GiB of the host.
model:
  name: Qwen/Qwen3-8B
  quantize: nf4
  lora:
    rank: 16
    alpha: 32
  overrides:
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  train: train.jsonl
  max_length: 131072
train:
  batch_size: 4
  microbatch_tokens: 131072
  packing: false
  recompute: full
  offload: activations
optimizer:
  learning_rate: 2e-4
checkpoint:
  every: 20
output_dir: runs/qwen3-8b-qlora-128k
