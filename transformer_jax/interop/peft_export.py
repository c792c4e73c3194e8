"""Writing a run's LoRA factors as an adapter that the `peft` library loads."""

import dataclasses
import re

import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.run_folder import LoraRun
from transformer_jax.checkpoints.tensor_files import leave_mapped, write_json, write_tensors
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote, new_folder
from transformer_jax.interop import peft_import
from transformer_jax.interop.families.family import Family
from transformer_jax.interop.huggingface_import import Pretrained, convert, open_pretrained
from transformer_jax.interop.peft_import import Adapter
from transformer_jax.interop.weight_mapping import Tensors, flat_weights, paths_by_name
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import Gpt2, LanguageModel
from transformer_jax.model.variants.encoders import Bert, TextEncoder
from transformer_jax.model.variants.whisper import Whisper
from transformer_jax.progress import log

_TASK_TYPES = {
    Transformer: "SEQ_2_SEQ_LM", LanguageModel: "CAUSAL_LM", Gpt2: "CAUSAL_LM", TextEncoder: "FEATURE_EXTRACTION",
    Bert: "FEATURE_EXTRACTION", Whisper: None,  # peft's classes for a task all expect input ids.
}  # fmt: skip
_EXPORT_MERGED = "--format huggingface writes the merged model"


def export_peft(run: LoraRun, path: AnyPath, base: str | None = None) -> None:
    """`base` names the model that the adapter is for, in transformers' format. By default it is the run's origin."""
    model, base = run.bundle.model, base or run.init_from
    if type(model) not in _TASK_TYPES:
        raise InputError(f"--format peft does not take a {type(model).__name__}")
    try:
        pretrained = open_pretrained(base)
    except InputError as error:
        raise InputError(f"an adapter needs its base in transformers' format, which --base names: {error}") from error
    if pretrained.adapter:
        raise InputError(f"{base} is an adapter itself, so it cannot be the base of another; {_EXPORT_MERGED}")
    original = convert(pretrained, inference_only=True, place=leave_mapped)
    _require_same_vocabulary(run.bundle, original, base)
    _require_same_architecture(run.bundle, original, base)
    adapter = _adapter(run, pretrained.family, base)
    _require_same_weights(run.bundle, pretrained._replace(adapter=adapter))
    with new_folder(path, last=peft_import.CONFIG) as folder:
        tensors = {peft_import.PREFIX + name: tensor for name, tensor in adapter.tensors.items()}
        write_tensors(folder / peft_import.SAFE_WEIGHTS, tensors, {"format": "pt"})
        write_json(folder / peft_import.CONFIG, adapter.settings)
    if (tokenizer := run.bundle.tokenizer) and getattr(model, "start_token", False) and not original.model.start_token:
        start = tokenizer.target.piece(tokenizer.start_id)
        log.warning("the base's tokenizer adds no start token, but training did; start each prompt with %s", start)


def _adapter(run: LoraRun, family: Family, base: str) -> Adapter:
    """A module with a weight that was trained in full is saved whole. Any other module with factors gets LoRA."""
    weights, tensors = flat_weights(run.bundle.variables), {}
    paths = {_tensor_name(name, run.bundle): paths for name, paths in paths_by_name(weights, family.names).items()}
    whole = {name.rpartition(".")[0] for name in paths if run.trained.keys() & paths[name]}
    if whole:
        written = family.write(run.bundle.model, weights)[1]
        tensors = {name: written[name] for name in paths if name.rpartition(".")[0] in whole and name in written}
    ranks = {}
    for name, kernels in paths.items():
        module = name.removesuffix(".weight")
        if module not in whole and (factors := _fused_factors(kernels, weights, run.trained)):
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = factors
            ranks[module] = len(factors[0])
    fused_ranks = {re.escape(module): rank for module, rank in ranks.items() if rank != run.rank}
    folder = local_or_remote(base)
    name, _, revision = (str(folder.resolve()), "", "") if folder.exists() else base.partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[type(run.bundle.model)],
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": run.rank,
        "lora_alpha": run.alpha,
        "rank_pattern": fused_ranks,
        "alpha_pattern": {pattern: run.alpha * rank / run.rank for pattern, rank in fused_ranks.items()},
        "target_modules": sorted(ranks),
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": any(".c_" in module for module in ranks),
        "inference_mode": True,
    }
    if not ranks or "" in whole:  # BART's output bias belongs to no module.
        raise InputError(f"a PEFT adapter cannot hold these training.lora.unfrozen weights; {_EXPORT_MERGED}")
    return Adapter(settings, tensors)


def _tensor_name(name: str, bundle: Bundle) -> str:
    """T5's name map always says `wi`, but transformers calls that layer `wi_1` in a gated T5."""
    return name.replace(".wi.", ".wi_1.") if bundle.model.config.gated else name


def _fused_factors(paths: list[str], weights: Tensors, trained: Tensors) -> tuple[np.ndarray, np.ndarray] | None:
    """peft's A and B for one tensor. If that holds several kernels, as in GPT-2, their ranks add up."""
    downs, ups, widths = [], [], [weights[path].shape[-1] for path in paths]
    for index, path in enumerate(paths):
        if path.endswith("/kernel") and (layer := path.removesuffix("/kernel")) + "/lora_up" in trained:
            downs.append(trained[f"{layer}/lora_down"].T)
            ups.append(np.pad(trained[f"{layer}/lora_up"].T, [(sum(widths[:index]), sum(widths[index + 1 :])), (0, 0)]))
    return (np.concatenate(downs), np.concatenate(ups, axis=1)) if downs else None


def _require_same_vocabulary(ours: Bundle, base: Bundle, name: str) -> None:
    """New tokens may have taken spare rows of the embedding matrix, so the weights' shapes do not show them."""
    if not (ours.tokenizer and base.tokenizer):
        return
    sizes, before = ((side.source_side.vocab_size, side.vocab_size) for side in (ours.tokenizer, base.tokenizer))
    if sizes != before:
        raise InputError(
            f"the run added tokens to the vocabulary of {name}, which a PEFT adapter cannot do; "
            f"train with tokenizer.extend=false, or {_EXPORT_MERGED}"
        )


def _require_same_architecture(ours: Bundle, base: Bundle, name: str) -> None:
    before = dataclasses.asdict(base.model.config)
    for option, value in dataclasses.asdict(ours.model.config).items():
        if value != before[option] and option != "max_len" and "dropout" not in option:
            raise InputError(
                f"the run has model.{option}={value}, but {name} has {before[option]}, "
                f"which a PEFT adapter cannot change; {_EXPORT_MERGED}"
            )


def _require_same_weights(ours: Bundle, adapted: Pretrained) -> None:
    """Imports the adapter again, which catches both a wrong base and a change that the format cannot express."""
    try:
        theirs = flat_weights(convert(adapted, inference_only=True, place=leave_mapped).variables)
    except InputError as error:
        raise InputError(f"a PEFT adapter cannot express this run ({error}); {_EXPORT_MERGED}") from error
    weights = flat_weights(ours.variables)
    for path in sorted(weights.keys() | theirs.keys()):
        is_in_both = path in weights and path in theirs
        if not (is_in_both and np.allclose(theirs[path].astype(np.float32), weights[path], rtol=1e-4, atol=1e-5)):
            raise InputError(
                f"{adapted.name} with this adapter would differ from the run in {path}; name the model that the run "
                f"started from with --base, or {_EXPORT_MERGED}"
            )
