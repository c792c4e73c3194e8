# Distills the run of finetune-t5.yaml into a student with two of its six decoder layers.
output_dir: runs/distill-t5

data:
  dir: data/multi30k
  train: {source: train.en.gz, target: train.de.gz}
  valid: {source: val.en.gz, target: val.de.gz}

model:
  num_decoder_layers: 2

training:
  init_from: runs/finetune-t5  # The student inherits its source prefix, dropout of 0 and beam size of 4.
  teacher: runs/finetune-t5
  teacher_weight: 0.8
  freeze: [encoder, shared_embedding]  # Only the decoder has lost layers, and frozen weights make a step cheaper.
  max_steps: 360
  batch_tokens: 512
  optimizer: adafactor  # Its updates follow each weight's scale, so the decoder recovers faster than with Adam.
  learning_rate: 2e-2
  schedule: linear
  warmup_steps: 20
  clip_norm: 1.0
  label_smoothing: 0.0
  log_every: 20

checkpoint:
  every_steps: 180
  keep: 1
