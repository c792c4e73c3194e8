# Trains the architecture of `pretrain-multi30k.yaml` from scratch on Multi30k's first 2,000 pairs. Its tokenizer sees
# only those pairs, so it has half the vocabulary. The recipe is that of `finetune-multi30k-2000.yaml`, but with the
# stronger weight decay that is the default for so short a run from scratch. Make the files with
#   for side in en de; do zcat data/multi30k/train.$side.gz | head -2000 > data/multi30k/first-2000.$side; done
output_dir: runs/multi30k-2000

data:
  dir: data/multi30k
  train: {source: first-2000.en, target: first-2000.de}
  valid: {source: val.en.gz, target: val.de.gz}
  max_length: 64

tokenizer:
  vocab_size: 2000

model:
  preset: t5
  d_model: 128
  num_heads: 4
  num_encoder_layers: 4
  num_decoder_layers: 2
  d_ff: 192
  dropout: 0.2
  token_dropout: 0.15

training:
  max_steps: 900
  batch_tokens: 1536
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 100
  weight_decay: 0.5
  clip_norm: 1.0

checkpoint:
  keep: 1

decoding:
  length_penalty: 1.5
