"""The commands that make one model folder from another: `average`, `import` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from transformer_jax.cli.flags import ModelPath, SourcePrefix, Step
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote, require_free
from transformer_jax.progress import log

Out = Annotated[Path, Argument(help="The folder to write; it must be new or empty.")]


def average(
    run: Annotated[str, Argument(help="A run, or its checkpoints.")],
    out: Out,
    last: Annotated[int | None, Option(help="Average only this many of the latest checkpoints.")] = None,
) -> None:
    """Make a model by averaging a run's checkpoints."""
    from transformer_jax.checkpoints.model_folder import save
    from transformer_jax.checkpoints.run_folder import average_checkpoints

    folder = _destination(out)
    bundle, steps = average_checkpoints(run, last)
    save(folder, *bundle)
    log.info("Averaged steps %s into %s", ", ".join(map(str, steps)), folder)


def import_(
    name: Annotated[str, Argument(help="A Hugging Face name or folder.")], out: Out, source_prefix: SourcePrefix = None
) -> None:
    """Make a model folder from a Hugging Face model."""
    from transformer_jax.checkpoints.model_folder import save
    from transformer_jax.inference.load_model import read_bundle

    folder = _destination(out)
    save(folder, *read_bundle(name).with_source_prefix(source_prefix))
    log.info("Wrote %s", folder)


def export(
    model: ModelPath,
    out: Out,
    format: Annotated[
        Literal["ctranslate2", "huggingface", "peft"],
        Option(help="`ctranslate2`, `huggingface` for transformers, or `peft` for a run's LoRA adapter alone."),
    ],
    step: Step = None,
    quantization: Annotated[
        Literal["int8"] | None, Option(help="For `ctranslate2`: store the weight matrices as 8-bit integers.")
    ] = None,
    base: Annotated[
        str | None, Option(help="For `peft`: the base model's Hugging Face name or folder. By default, `init_from`.")
    ] = None,
) -> None:
    """Write a folder that CTranslate2, transformers or peft loads."""
    from transformer_jax.inference.load_model import read_bundle
    from transformer_jax.interop.ctranslate2_export import export_ctranslate2
    from transformer_jax.interop.generation_settings import for_ctranslate2, how_to_choose_languages
    from transformer_jax.interop.huggingface_export import export_huggingface
    from transformer_jax.model.variants.whisper import Whisper

    if quantization and format != "ctranslate2":
        raise InputError(f"--quantization needs --format ctranslate2; the {format} format is written in float32")
    if base and format != "peft":
        raise InputError("--base needs --format peft")
    folder = _destination(out)
    if format == "peft":
        from transformer_jax.checkpoints.run_folder import read_lora_run  # Orbax is slow to import.
        from transformer_jax.interop.peft_export import export_peft

        run = read_lora_run(model, step)
        export_peft(run, folder, base)
        bundle = run.bundle
    else:
        bundle = read_bundle(model, step, inference_only=True)
        if format == "ctranslate2":
            export_ctranslate2(bundle, folder, quantization)
        else:
            export_huggingface(bundle, folder)
    log.info("Wrote %s", folder)
    if isinstance(bundle.model, Whisper):
        if format == "ctranslate2" and bundle.tokenizer and (language := bundle.tokenizer.languages.source):
            log.warning("the format stores no language; pass language=%r to faster-whisper's transcribe", language)
    elif format == "ctranslate2" and bundle.tokenizer:
        search = for_ctranslate2(bundle.decoding, bundle.tokenizer)
        log.warning("the format stores no search settings; pass %s to translate_batch", search)
    if advice := bundle.tokenizer and how_to_choose_languages(bundle.tokenizer.languages, format):
        log.warning("the model must be told its languages: %s", advice)
    if bundle.tokenizer and bundle.tokenizer.source_prefix:
        log.warning("the format stores no source prefix; start each source with '%s '", bundle.tokenizer.source_prefix)


def _destination(out: Path) -> AnyPath:
    """Checks the output folder before any slow work starts."""
    from transformer_jax.checkpoints.run_layout import require_outside_runs

    folder = local_or_remote(out)
    require_outside_runs(folder)
    require_free(folder)
    return folder
