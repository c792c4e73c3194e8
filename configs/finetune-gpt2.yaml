# Fine-tunes distilgpt2 on Multi30k's English captions. Get the data with `download multi30k`.
output_dir: runs/finetune-gpt2
task: language_model

data:
  dir: data/multi30k
  train: train.en.gz
  valid: val.en.gz

model:  # The run sees each caption at most once.
  dropout: 0.0
  attention_dropout: 0.0

training:
  init_from: distilbert/distilgpt2
  max_steps: 280
  batch_tokens: 512
  optimizer: adam
  learning_rate: 2e-4
  schedule: linear
  warmup_steps: 20
  clip_norm: 1.0
  log_every: 20

checkpoint:
  keep: 1
