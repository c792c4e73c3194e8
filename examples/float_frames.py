"""Float frames as the source, as in speech. They are synthetic: each symbol is two noisy copies of a fixed vector."""

import functools

import flax.linen as nn
import numpy as np

import transformer_jax as tj

START, END, VOCABULARY, FEATURES, LENGTH = 0, 1, 12, 16, 5
SOUNDS = np.random.default_rng(0).normal(size=(VOCABULARY, FEATURES))


@tj.register("model", "from_frames")
class FromFrames(tj.Transformer):
    def setup(self):
        super().setup()
        self.frames, self.frame_positions = nn.Dense(self.config.d_model), tj.PositionalEncoding(self.config.d_model)

    def encode(self, src, src_mask=None, *, src_segments=None, train=False):
        is_real = src_mask if src_segments is None else src_segments != 0  # A row has one utterance.
        mask = None if is_real is None else is_real[:, None, None, :]
        return self.encoder(self.frame_positions(self.frames(src)), mask, train=train)

    def example_inputs(self):
        return np.zeros((1, 1, FEATURES)), np.zeros((1, 1), int)


def utterances(seed, rows=32):
    random = np.random.default_rng(seed)
    symbols = random.integers(2, VOCABULARY, (rows, LENGTH))
    frames = random.normal(SOUNDS[symbols.repeat(2, axis=1)], 0.3)
    tgt, labels = np.insert(symbols, 0, START, axis=1), np.insert(symbols, LENGTH, END, axis=1)
    return tj.Batch(frames, tgt, labels, np.ones(frames.shape[:2], int), np.ones_like(labels))


if __name__ == "__main__":
    sizes = {"tgt_vocab_size": VOCABULARY, "d_model": 32, "d_ff": 64, "num_heads": 4, "dropout": 0}
    depths = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    config = {"output_dir": "runs/frames", "model_type": "from_frames", "model": sizes | depths}
    for done, steps in ((0, 100), (100, 600)):  # The second call resumes.
        training = {"max_steps": steps, "warmup_steps": 50, "learning_rate": 0.01}
        batches = map(utterances, range(done, steps))
        run = tj.train(config | {"training": training}, batches=batches, valid_batches=[utterances(1000)])
    print(run)

    model, variables, _ = tj.load("runs/frames")
    unseen = utterances(1001)
    memory = model.apply(variables, unseen.src, method="encode")
    cache = model.apply(variables, memory, 2 * LENGTH, method="init_cache")
    step = functools.partial(model.apply, variables, method="decode_step")
    result = tj.beam_search(step, cache, unseen.tgt[:, 0], eos_id=END, beam_size=4, max_length=2 * LENGTH)
    print(result.tokens[0, 0, : result.lengths[0, 0]], "for", unseen.labels[0])
    assert (result.tokens[:, 0, :LENGTH] == unseen.labels[:, :LENGTH]).mean() > 0.95
