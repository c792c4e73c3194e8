"""Train with your own loop: python own_training_loop.py SOURCE_FILE TARGET_FILE STEPS"""

import sys
from pathlib import Path

import jax
import optax

import transformer_jax as tj

sources, targets = (Path(name).read_bytes().decode().removesuffix("\n").split("\n") for name in sys.argv[1:3])
tokenizer = tj.Tokenizer.train(sources + targets, vocab_size=4000)
batches = tj.make_batches(sources, targets, tokenizer, batch_tokens=512)

size = tokenizer.vocab_size
layers = {"num_encoder_layers": 1, "num_decoder_layers": 1, "pre_norm": True}
model = tj.Transformer(tj.TransformerConfig(src_vocab_size=size, tgt_vocab_size=size, d_model=64, d_ff=128, **layers))
first = next(batches)
variables = jax.jit(model.init)(jax.random.key(0), first.src, first.tgt)

optimizer = optax.adamw(3e-3)
state = tj.TrainState.create(variables["params"], optimizer)
train_step = tj.make_train_step(model, optimizer)
for step in range(1, int(sys.argv[3]) + 1):
    state, metrics = train_step(state, next(batches))
    if step % 100 == 0:
        print(f"step {step}: loss {metrics['loss']:.3f}")
        tj.save_state("checkpoints", step, state, overwrite=True)  # tj.restore_state reads it back.

tj.save("my-model", model, state.variables, tokenizer)
print(tj.Translator.load("my-model").translate(sources[:1])[0])
