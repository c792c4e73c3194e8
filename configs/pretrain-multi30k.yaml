# Pretrains a small T5 on Multi30k's two sides as unpaired text. Get the data with `download multi30k`.
output_dir: runs/pretrain-multi30k
task: denoising

data:
  dir: data/multi30k
  train: [train.en.gz, train.de.gz]  # No row spans two files, so no sentence meets its translation.
  valid: [{path: val.en.gz, name: en}, {path: val.de.gz, name: de}]
  max_length: 32

# Short rows and much noise give many targets for little work.
denoising:
  noise_density: 0.5
  mean_span_length: 5

tokenizer:
  vocab_size: 4000

model:
  preset: t5
  d_model: 128
  num_heads: 4
  num_encoder_layers: 4
  num_decoder_layers: 2
  d_ff: 192
  dropout: 0.0

training:
  max_steps: 2400
  batch_tokens: 2304
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 200
  weight_decay: 0.2
  clip_norm: 1.0

checkpoint:
  keep: 1
