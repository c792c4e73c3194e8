"""The memory that `tj.load` takes for random weights of a published model's shape, beyond that of the imports."""

import tempfile
from pathlib import Path

from measuring import in_new_process, new_process, peak_gigabytes, print_table

MODELS = {
    "mT5-small": ("mt5", {}),
    "NLLB-200, 600M": ("m2m_100", {"vocab_size": 256206}),
}


def write_with_transformers(folder, model_type, settings):
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            transformers.AutoConfig.for_model(model_type, **settings)
        )
    model.to_empty(device="cpu").tie_weights()
    if model_type == "mt5":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    for weight in model.parameters():
        weight.data.uniform_()
    model.save_pretrained(folder / "safetensors")
    model.config.save_pretrained(folder / "pickled")
    torch.save(model.state_dict(), folder / "pickled/pytorch_model.bin")


def write_ours(folder):
    import transformer_jax as tj

    tj.save(folder / "ours", *tj.load(folder / "safetensors"))


def measure(folder):
    import jax

    import transformer_jax as tj

    if folder.name == "pickled":
        import torch  # noqa: F401
    load, mesh = tj.load, tj.make_mesh(fsdp=jax.device_count()) if jax.device_count() > 1 else None
    jax.numpy.zeros(1).block_until_ready()
    before = peak_gigabytes()
    weights = sum(weight.nbytes for weight in jax.tree.leaves(load(folder, mesh=mesh)[1])) / 1e9
    return weights, (peak_gigabytes() - before) / weights


def measure_on(devices, folder):
    with new_process({"JAX_NUM_CPU_DEVICES": str(devices)}) as process:
        return process.submit(measure, folder).result()


def rows():
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            in_new_process(write_with_transformers, Path(scratch), *model)
            in_new_process(write_ours, Path(scratch))
            cases = (("safetensors", 1), ("pickled", 1), ("ours", 1), ("safetensors", 4))
            results = [measure_on(devices, Path(scratch, layout)) for layout, devices in cases]
        yield name, f"{results[0][0]:.2f}", *(f"{ratio:.2f}" for _, ratio in results)


def main():
    print_table(("Shape", "Weights, GB", "safetensors", "`pytorch_model.bin`", "Our folder", "`fsdp=4`"), rows())


if __name__ == "__main__":
    main()
