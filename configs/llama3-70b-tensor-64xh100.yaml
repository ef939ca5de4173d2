# Llama 3.1 70B at 8k tokens on eight nodes of eight H100s. Each node is a stage, with a tensor axis over its cards.
# A card keeps an eighth of each micro-batch's activations, so no layer has to be recomputed in full.
model:
  name: meta-llama/Llama-3.1-70B-Instruct
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
optimizer:
  learning_rate: 5e-6
mesh:
  pipeline: 8
  tensor: 8
checkpoint:
  every: 100
output_dir: runs/llama3-70b-tensor
