# Fine-tunes t5-small on raw Multi30k, English to German. Get the data with `download multi30k`.
output_dir: runs/finetune-t5

data:
  dir: data/multi30k
  train: {source: train.en.gz, target: train.de.gz}
  valid: {source: val.en.gz, target: val.de.gz}
  source_prefix: "translate English to German:"

model:
  dropout: 0.0  # The run sees each pair at most once.

training:
  init_from: google-t5/t5-small
  freeze: [shared_embedding]
  max_steps: 320
  batch_tokens: 640
  optimizer: adam
  learning_rate: 1e-3
  schedule: linear
  warmup_steps: 20
  clip_norm: 1.0
  label_smoothing: 0.0
  log_every: 20

checkpoint:
  every_steps: 160
  keep: 1

decoding:
  beam_size: 4
