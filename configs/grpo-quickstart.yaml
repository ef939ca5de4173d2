# Teaches a small model to work out a sum within 14 tokens, from nothing but a check of its final number. Run it from
# the repository's root; it needs no GPU. examples/sums/make_data.py generated the rows.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 32}
data:
  train: examples/sums/train.jsonl
  eval: examples/sums/eval.jsonl
  max_length: 64
rl:
  reward: jengine.rewards:numeric_answer
  system_prompt: Be brief.
  group_size: 8
  max_tokens: 14
train:
  steps: 30
  batch_size: 4
  eval_every: 10
  microbatch_tokens: 256
optimizer:
  learning_rate: 3e-4
checkpoint:
  every: 10
log:
  samples: 3
output_dir: runs/grpo-quickstart
