# The run of docs/tutorial.md: LoRA on a few model-written chats that call a tool. Run it from this folder.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: train.jsonl
  eval: eval.jsonl
  chat_template: template.jinja
train:
  epochs: 4
  batch_size: 4
optimizer:
  learning_rate: 1e-3
output_dir: runs/orders
