# Teaches a small model to log shop orders as JSON. It needs no GPU. From this folder, run:
#
#   jengine train config.yaml
#
# The same command resumes a run that was stopped. Any key can also be set there, as in train.steps=100.
# jengine's docs/reference/configuration.md lists them all.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # A Hugging Face name, or a folder.
  # lora: {rank: 16}  # Trains an adapter, and leaves the model's own weights frozen.

# Paths are relative to the working directory. The sample chats were generated from model-written patterns.
# For your own JSON, CSV or Parquet file, `jengine inspect FILE --model NAME` shows what would be trained on.
data:
  train: train.jsonl
  eval: eval.jsonl  # Held out, and optional.
  # max_length: 2048  # In tokens. A longer sample loses its end.

train:
  steps: 30  # Or epochs.
  batch_size: 8  # Samples an optimizer step, on any number of devices.
  eval_every: 10

optimizer:
  learning_rate: 1e-4  # The peak, after a warm-up. Larger models need less; the default is 2e-5.

# By default the weights are sharded over all devices. `jengine plan config.yaml --devices 8` lists the meshes that fit.
# mesh: {pipeline: 1, context: 1, expert: 1}

# checkpoint: {every: 10}  # In steps. A run also saves every 30 minutes, and at its end.

output_dir: runs/quickstart  # Gets metrics.jsonl, checkpoints/ and the trained model/.
