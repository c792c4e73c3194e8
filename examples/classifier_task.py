"""A classifier on the encoder, as a custom task. The data is synthetic: does token 1 come before token 2?"""

import itertools

import flax.linen as nn
import numpy as np

import transformer_jax as tj


@tj.register("model", "classifier")
class Classifier(tj.Model):
    classes: int

    @nn.compact
    def __call__(self, ids, train=False):
        x = tj.TransformerEmbedding(self.config.src_vocab_size, self.config.d_model, dropout=0)(ids)
        return nn.Dense(self.classes)(tj.Encoder(self.config)(x, train=train).mean(axis=1))

    def example_inputs(self):
        return (np.zeros((1, 1), int),)


def examples(seed):
    ids = np.random.default_rng(seed).permuted(np.tile(np.arange(8), (64, 1)), axis=1)
    return {"ids": ids, "labels": ((ids == 1).argmax(axis=1) < (ids == 2).argmax(axis=1)).astype(int)}


@tj.register("task", "order")
class Order(tj.Task):
    def model(self, config):
        return Classifier(config, classes=2)

    def batches(self, tokenizer, step):
        return (examples((0, number)) for number in itertools.count(step))

    def valid_batches(self, tokenizer):
        return [examples((1, number)) for number in range(4)]

    def loss(self, model, variables, batch, key):
        train = key is not None
        logits = model.apply(variables, batch["ids"], train, rngs={"dropout": key} if train else None)
        return tj.cross_entropy(logits, batch["labels"]), {"accuracy": (logits.argmax(-1) == batch["labels"]).mean()}


if __name__ == "__main__":
    sizes = {"src_vocab_size": 8, "d_model": 32, "d_ff": 64, "num_heads": 4, "num_encoder_layers": 1}
    validation = {"metric": "accuracy", "mode": "max"}
    config = {"output_dir": "runs/order", "task": "order", "model": sizes, "validation": validation}
    training = {"learning_rate": 0.003, "warmup_steps": 50, "schedule": "constant", "micro_batch_tokens": 32}
    for steps in (100, 400):  # The second call resumes. Each batch of 64 rows is two micro-batches.
        run = tj.train(config | {"training": training | {"max_steps": steps}})
    print(run)

    model, variables, _ = tj.load("runs/order")
    unseen = examples((2, 0))
    assert (model.apply(variables, unseen["ids"]).argmax(-1) == unseen["labels"]).mean() > 0.9
