# Pretrains T5 1.1 Base by span corruption.
# Name your text, with one document a line: `data.train=corpus.txt data.valid=valid.txt`.
output_dir: runs/t5-base
task: denoising

data:
  train: data/corpus.txt
  max_length: 512

tokenizer:
  vocab_size: 32128  # With the 100 sentinels.

model:
  preset: t5
  d_model: 768
  num_heads: 12
  num_encoder_layers: 12
  num_decoder_layers: 12
  d_ff: 2048
  dropout: 0.0  # Turn it on again to fine-tune.

training:
  max_steps: 524288
  batch_tokens_per_device: 7296  # 64 rows of 512 source and 114 target tokens. The paper's batch is 128 rows.
  optimizer: adafactor
  learning_rate: 0.01
  schedule: inverse_sqrt
  warmup_steps: 10000

validation:
  every_steps: 5000

checkpoint:
  every_minutes: 30
