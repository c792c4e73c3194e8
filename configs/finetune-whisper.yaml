# whisper-tiny on English read by Mandarin speakers: 800 clips (51 minutes) of speechocean762.
# The data is not included, so point data.dir at your own train.csv and valid.csv.
# Each table has the columns audio and text.
task: speech
output_dir: runs/finetune-whisper
data:
  dir: data/accented-speech
  train: {path: train.csv, source_lang: en}
  valid: valid.csv
training:
  init_from: openai/whisper-tiny
  log_every: 25
