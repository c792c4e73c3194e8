# The big model of "Attention Is All You Need" on WMT14 English-German. Get the data with `download wmt14`.
output_dir: runs/big

data:
  dir: data/wmt14
  train: {source: train.en, target: train.de}
  valid: {source: newstest2013.en, target: newstest2013.de}

tokenizer:
  vocab_size: 37000

model:
  preset: paper
  d_model: 1024
  num_heads: 16
  num_encoder_layers: 6
  num_decoder_layers: 6
  d_ff: 4096
  dropout: 0.3
  share_embeddings: true
  tie_output: true

training:
  max_steps: 300000
  batch_tokens: 25000
  optimizer: adam
  schedule: inverse_sqrt
  warmup_steps: 4000
  label_smoothing: 0.1

validation:
  every_steps: 5000

# The paper scores the mean of the last 20 checkpoints, 10 minutes apart: `average runs/big runs/big-mean`.
checkpoint:
  every_minutes: 10
  keep: 20

decoding:
  beam_size: 4
  length_penalty: 0.6
