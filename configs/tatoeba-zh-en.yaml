# Chinese to English on Tatoeba's pairs (see docs/training.md). `cmn.txt` has English, Chinese and a credit on each
# line. For English to Chinese, add "data.train.columns=[1,2]" and another output_dir.
output_dir: runs/tatoeba-zh-en

data:
  dir: data/tatoeba
  train: {path: cmn.txt, columns: [2, 1]}
  split: {valid: 1000, test: 1000}

tokenizer:
  vocab_size: 5500

model:
  preset: modern
  d_model: 128
  num_heads: 4
  num_encoder_layers: 4
  num_decoder_layers: 2
  d_ff: 192
  dropout: 0.1
  token_dropout: 0.1

training:
  max_steps: 2800
  batch_tokens: 2304
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 200
  weight_decay: 0.4
  clip_norm: 1.0

validation:
  every_steps: 1400

checkpoint:
  every_steps: 350

decoding:
  length_penalty: 1.5
