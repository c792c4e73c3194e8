"""Starts a run with `train`, and continues it in a custom loop with its step and batches. The text is synthetic."""

import itertools

import transformer_jax as tj

if __name__ == "__main__":
    config = {
        "output_dir": "runs/continued",
        "data": {"synthetic": True, "split": {"valid": 0}},
        "model": {"d_model": 32, "num_encoder_layers": 1, "num_decoder_layers": 1},
        "training": {"max_steps": 40, "batch_tokens": 512, "schedule": "cosine", "warmup_steps": 5},
        "checkpoint": {"every_steps": 20},
    }
    finished = tj.train(config)

    run = tj.restore_run("runs/continued", step=20)
    state = run.state
    for batch in itertools.islice(run.batches(), run.config.training.max_steps - run.step):
        state, metrics = run.train_step(state, batch)  # It donates the old state's buffers.
        print(f"step {state.step}: loss {metrics['loss']:.3f}")

    embeddings = [end.params["shared_embedding"]["embedding"] for end in (state, finished.state)]
    assert (embeddings[0] == embeddings[1]).all()  # The loop took exactly the steps that `train` did.
    tj.save("continued-model", run.model, state.variables, run.tokenizer)
