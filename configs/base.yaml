# The base model of "Attention Is All You Need" on WMT14 English-German. Get the data with `download wmt14`.
output_dir: runs/base

data:
  dir: data/wmt14
  train: {source: train.en, target: train.de}
  valid: {source: newstest2013.en, target: newstest2013.de}

tokenizer:
  vocab_size: 37000

model:
  preset: paper
  d_model: 512
  num_heads: 8
  num_encoder_layers: 6
  num_decoder_layers: 6
  d_ff: 2048
  dropout: 0.1
  share_embeddings: true
  tie_output: true

training:
  max_steps: 100000
  batch_tokens: 25000
  optimizer: adam
  schedule: inverse_sqrt
  warmup_steps: 4000
  label_smoothing: 0.1

validation:
  every_steps: 5000

# The paper scores the mean of the last 5 checkpoints, 10 minutes apart: `average runs/base runs/base-mean`.
checkpoint:
  every_minutes: 10
  keep: 5

decoding:
  beam_size: 4
  length_penalty: 0.6
