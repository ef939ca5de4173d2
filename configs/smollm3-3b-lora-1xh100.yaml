# SmolLM3 with LoRA on one H100.
model:
  name: HuggingFaceTB/SmolLM3-3B
  lora:
    rank: 16
    alpha: 32
data:
  train: train.jsonl
  max_length: 4096
train:
  batch_size: 32
  microbatch_tokens: 8192
optimizer:
  learning_rate: 2e-4
checkpoint:
  every: 200
output_dir: runs/smollm3-3b-lora
