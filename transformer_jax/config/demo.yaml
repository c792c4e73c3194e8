# The built-in demo: a small model learns a synthetic toy grammar of English and German.
output_dir: runs/demo

data:
  synthetic: true
  split: {valid: 100}

tokenizer:
  vocab_size: 500

model:
  preset: paper
  d_model: 64
  num_heads: 4
  num_encoder_layers: 2
  num_decoder_layers: 2
  d_ff: 128
  pre_norm: true
  share_embeddings: true
  tie_output: true

training:
  max_steps: 300
  batch_tokens: 1024
  optimizer: muon
  learning_rate: 0.01
  warmup_steps: 40
  log_every: 50

validation:
  every_steps: 100

checkpoint:
  every_steps: 100
