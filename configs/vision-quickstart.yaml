# Teaches a small vision-language model to answer questions on drawn shapes in a word or two. Run it from the
# repository's root; it needs no GPU. examples/pictures/swap.py then shows that the answers come from the pictures.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_model]
data:
  train: examples/pictures/train.jsonl
  eval: examples/pictures/eval.jsonl
  max_pixels: 262144  # One tile of 512 x 512, where the model's own setting gives up to 17.
train:
  epochs: 1
  batch_size: 4
optimizer:
  learning_rate: 1e-4
output_dir: runs/vision-quickstart
