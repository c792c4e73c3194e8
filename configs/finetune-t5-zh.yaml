# Teaches t5-small Chinese, of which its tokenizer has no character, on Tatoeba's pairs.
# docs/training.md says where to get them.
output_dir: runs/finetune-t5-zh

data:
  dir: data/tatoeba
  train: {path: cmn.txt, columns: [1, 2], source_lang: en, target_lang: zh}
  split: {valid: 300, test: 1000}

tokenizer:
  extend: true

model:
  dropout: 0.0  # The run sees each pair once or twice.

training:
  init_from: google-t5/t5-small
  max_steps: 600
  batch_tokens: 640
  optimizer: adafactor
  learning_rate: 0.02
  schedule: linear
  warmup_steps: 20
  label_smoothing: 0.0
  log_every: 20

checkpoint:
  every_steps: 300
  keep: 1

decoding:
  beam_size: 4
