"""`train`."""

import logging
from typing import Annotated

from typer import Argument, Option

from transformer_jax.cli.flags import Plugins, load_plugin, settings_from
from transformer_jax.cli.process import tune_for_training
from transformer_jax.progress import log


def train(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file, or a run or its checkpoints; then overrides."),
    ] = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Join the other processes of a Slurm job or a TPU pod.")
    ] = False,
    coordinator: Annotated[str | None, Option(help="HOST:PORT of process 0, to start processes by hand.")] = None,
    num_processes: Annotated[int | None, Option(help="The total number of processes.")] = None,
    process_id: Annotated[int | None, Option(help="This process's number, from 0.")] = None,
    plugin: Plugins = None,
) -> None:
    """Train a model; run it again to resume.

    For your own pairs: `train data.train=pairs.csv output_dir=runs/mine`. The manual's reference lists every key.
    With no config and no data.train, it trains the built-in demo.
    """
    from transformer_jax.runtime import hosts

    tune_for_training()
    if distributed or (coordinator, num_processes, process_id) != (None, None, None):
        hosts.join_cluster(coordinator, num_processes, process_id)
        log.setLevel(logging.INFO if hosts.is_leader() else logging.ERROR)
    for name in plugin or ():  # Only now, because a plugin that makes an array starts JAX's back end.
        load_plugin(name)

    from transformer_jax.training import trainer
    from transformer_jax.training.validation import format_metrics

    run = trainer.train(settings_from(arguments or []))
    if run.scores and hosts.is_leader():
        label = "transcript:" if "valid_wer" in run.scores else "translation:"
        for source, output, reference in run.samples:
            print(f"source:      {source}\n{label:<13}{output}\nreference:   {reference}\n")
        bleu = "BLEU {valid_bleu:.2f} ({valid_bleu_signature})"
        has_bleu = "valid_bleu_signature" in run.scores
        wer_note = [f"({note})"] if (note := run.scores.get("valid_wer_signature")) else []
        print("Validation", bleu.format(**run.scores) if has_bleu else format_metrics(run.scores), *wer_note)
        of_sets = {key: value for key, value in run.scores.items() if key.endswith("_bleu") and key != "valid_bleu"}
        if of_sets and has_bleu:
            print("That is the mean of", format_metrics(of_sets))
