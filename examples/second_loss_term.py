"""Trains with a second loss term, which is logged by name: the z-loss, which keeps the logits small."""

import jax
import jax.numpy as jnp

import transformer_jax as tj


@tj.register("loss", "with_z_loss")
@tj.separable_loss  # No row is compared with another, so a CPU may split the batch among threads.
def with_z_loss(model, variables, batch, key, label_smoothing, extra):
    segments = {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments}
    logits = model.apply(variables, batch.src, batch.tgt, **segments, train=True, rngs={"dropout": key})
    cross_entropy = tj.cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
    z_loss = jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2, where=batch.tgt_segments != 0)
    return cross_entropy + extra.get("z_weight", 0.01) * z_loss, {"cross_entropy": cross_entropy, "z_loss": z_loss}


if __name__ == "__main__":
    config = {
        "output_dir": "runs/z-loss",
        "data": {"synthetic": True, "split": {"valid": 50}},
        "tokenizer": {"vocab_size": 500},
        "model": {"d_model": 32, "d_ff": 64, "num_encoder_layers": 1},
        "training": {"loss": "with_z_loss", "batch_tokens": 512, "warmup_steps": 20, "log_every": 50},
        "extra": {"z_weight": 0.02},  # Saved with the run, and passed to a loss that has a parameter `extra`.
    }
    logged = []
    tj.train(config, overrides={"training.max_steps": 100}, callbacks=[logged.append])
    run = tj.train(config, overrides={"training.max_steps": 300}, callbacks=[logged.append])  # It resumes.
    z_losses = {metrics["step"]: round(metrics["z_loss"], 1) for metrics in logged if "z_loss" in metrics}
    print("z-loss by step:", z_losses, "BLEU:", round(run.scores["valid_bleu"], 1))
    assert list(z_losses) == [50, 100, 150, 200, 250, 300] and z_losses[300] < z_losses[50]

    source, translation, _ = run.samples[0]
    assert tj.Translator.load("runs/z-loss").translate([source]) == [translation]
