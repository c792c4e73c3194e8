# Fine-tunes the result of `pretrain-multi30k.yaml` on the 2,000 pairs of `multi30k-2000.yaml`.
output_dir: runs/finetune-multi30k-2000

data:
  dir: data/multi30k
  train: {source: first-2000.en, target: first-2000.de}
  valid: {source: val.en.gz, target: val.de.gz}
  max_length: 64

model:
  dropout: 0.2
  token_dropout: 0.15

training:
  init_from: runs/pretrain-multi30k
  max_steps: 900
  batch_tokens: 1536
  optimizer: muon
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 100
  weight_decay: 0.3
  clip_norm: 1.0

checkpoint:
  keep: 1

decoding:
  length_penalty: 1.5
