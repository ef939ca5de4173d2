# gpt-oss-20b on eight H100s, with every weight. Its MXFP4 experts are decoded, and the export is bfloat16.
model:
  name: openai/gpt-oss-20b
data:
  train: train.jsonl
  max_length: 8192
train:
  batch_size: 128
  microbatch_tokens: 8192
  recompute: full
optimizer:
  learning_rate: 1e-5
mesh:
  expert: 8
  data: 1
checkpoint:
  every: 200
output_dir: runs/gpt-oss-20b
