# English to German on lower-cased, tokenized Multi30k, for the best score: `multi30k.yaml` with more epochs.
output_dir: runs/multi30k-best

data:
  dir: data/multi30k
  train: {source: train.lc.norm.tok.en, target: train.lc.norm.tok.de}
  valid: {source: val.lc.norm.tok.en, target: val.lc.norm.tok.de}
  max_length: 64

tokenizer:
  vocab_size: 4000

model:
  preset: modern
  d_model: 160
  num_heads: 5
  num_encoder_layers: 4
  num_decoder_layers: 3
  d_ff: 256
  dropout: 0.1
  token_dropout: 0.15

training:
  max_steps: 9000
  batch_tokens: 3072
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 200
  weight_decay: 0.3
  clip_norm: 1.0

validation:
  every_steps: 1000
  metric: loss
  tokenize: none  # The text is tokenized already.

checkpoint:
  every_steps: 500

decoding:
  beam_size: 8
  length_penalty: 1.5
  exact_stopping: true
