# One model for English to and from German (`download multi30k`) and Chinese (Tatoeba's `cmn.txt`).
# docs/training.md says where to get that file.
output_dir: runs/multilingual

data:
  dir: data
  train:
    - {source: multi30k/train.en.gz, target: multi30k/train.de.gz, source_lang: en, target_lang: de, both_ways: true}
    - {path: tatoeba/cmn.txt, columns: [1, 2], source_lang: en, target_lang: zh, both_ways: true}
  split: {valid: 1000, test: 2000}
  max_length: 64

tokenizer:
  vocab_size: 8000

model:
  preset: modern
  d_model: 128
  num_heads: 4
  num_encoder_layers: 4
  num_decoder_layers: 3
  d_ff: 256
  dropout: 0.05
  token_dropout: 0.0  # It would hide the tag too.

training:
  max_steps: 4400
  batch_tokens: 3072
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 200
  weight_decay: 0.2
  clip_norm: 1.0

validation:
  every_steps: 1100
  metric: loss

checkpoint:
  every_steps: 550

decoding:
  length_penalty: 1.5
