# English to German on raw Multi30k, in minutes on two cores. Get the data with `download multi30k`.
output_dir: runs/multi30k-quick

data:
  dir: data/multi30k
  train: {source: train.en.gz, target: train.de.gz}
  valid: {source: val.en.gz, target: val.de.gz}
  max_length: 64

tokenizer:
  vocab_size: 4000

model:
  preset: modern
  d_model: 128
  num_heads: 4
  num_encoder_layers: 4
  num_decoder_layers: 2
  d_ff: 192
  dropout: 0.05
  token_dropout: 0.1

training:
  max_steps: 1900
  batch_tokens: 2304
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 200
  weight_decay: 0.3
  clip_norm: 1.0
  log_every: 50

validation:
  every_steps: 1000

checkpoint:
  every_steps: 250

decoding:
  length_penalty: 1.5
