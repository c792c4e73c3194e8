import functools
import operator
from pathlib import Path

import pytest
import yaml
from flax.traverse_util import unflatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.config.loading import config_keys, read_config, settings_of, validated


@pytest.mark.parametrize("path", sorted(Path("configs").glob("*.yaml")), ids=str)
def test_every_shipped_config_is_valid(path):
    assert read_config(str(path)).output_dir == f"runs/{path.stem}"


def test_base_and_big_are_the_papers_recipes():
    base, big = (read_config(f"configs/{name}.yaml") for name in ("base", "big"))
    for config, sizes in ((base, (512, 8, 2048, 0.1, 100_000)), (big, (1024, 16, 4096, 0.3, 300_000))):
        model, training = config.model, config.training
        assert (model.d_model, model.num_heads, model.d_ff, model.dropout, training.max_steps) == sizes
        assert model.share_embeddings and model.tie_output and not model.pre_norm
        assert (training.optimizer, training.learning_rate, training.warmup_steps, training.batch_tokens) == (
            "adam",
            None,
            4000,
            25000,
        )


def test_overrides_are_converted_by_the_keys_type(tiny_config):
    overrides = [
        "training.learning_rate=1e-4", "output_dir=2024", "data.source_prefix=translate to German: ",
        "model.pre_norm=true", "training.freeze=[encoder]", "training.clip_norm=null",
        "data.train=[{source: a, target: b}, {source: c, target: d}]", "data.train.1.weight=2",
    ]  # fmt: skip
    config = read_config(str(tiny_config), overrides)
    assert (config.training.learning_rate, config.output_dir, config.data.source_prefix) == (
        1e-4,
        "2024",
        "translate to German: ",
    )
    assert config.model.pre_norm is True and config.training.freeze == ["encoder"] and config.training.clip_norm is None
    assert [files.weight for files in config.data.corpora] == [None, 2]


@pytest.mark.parametrize("text", ["no", "On", "true", "007", "1.10", "12:30", "2026-13-01", "1_000", "2024"])
def test_text_stays_as_it_is_written(tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(f"output_dir: {text}\ntraining: {{remat: yes, max_steps: 1_000, learning_rate: 1.0e-3}}")
    config = read_config(str(path), ["data.train.columns=[en,no]", "data.train=pairs.csv"])
    assert (config.output_dir, config.data.train.columns) == (text, ("en", "no"))
    assert (config.training.remat, config.training.max_steps, config.training.learning_rate) == (True, 1000, 0.001)


def test_dotted_keys_work_in_a_file_and_a_dict(tmp_path):
    dotted = {"data.train.header": True, "training.max_steps": 5, "training": {"lora.rank": 2, "init_from": "a"}}
    dotted["data"] = {"train": "pairs.csv"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dotted))
    config = read_config(str(tmp_path / "config.yaml"))
    assert (config.training.max_steps, config.training.lora.rank, config.data.train.header) == (5, 2, True)
    assert validated(settings_of(dotted)) == config
    with pytest.raises(tj.InputError, match=r"training\.max_steps appears twice"):
        settings_of({"training.max_steps": 5, "training": {"max_steps": 6}})


def test_what_is_given_twice_gets_a_warning():
    with pytest.warns(UserWarning, match="data.train is given twice"):
        assert read_config(None, ["data.train=a.csv", "data.train=b.csv"]).data.train.path == "b.csv"


def test_extra_values_get_the_types_that_they_are_written_as(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "extra: {rate: 1e-4, on: true, language: no, code: '5', nested: {sizes: [1, 0.50]}}"
    )
    config = read_config(str(tmp_path / "a.yaml"), ["extra.alpha=0.5", "extra.name=007", "extra.more=[false, a]"])
    in_the_file = {"rate": 1e-4, "on": True, "language": "no", "code": "5", "nested": {"sizes": [1, 0.5]}}
    assert config.extra == in_the_file | {"alpha": 0.5, "name": "007", "more": [False, "a"]}


def test_a_config_saved_on_windows_is_the_same(tiny_config):
    expected = read_config(str(tiny_config))
    tiny_config.write_bytes(b"\xef\xbb\xbf" + tiny_config.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(str(tiny_config)) == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.max_step=5", ["training.max_step;", "did you mean training.max_steps"]),
        ("data.train.sorce=a", ["data.train.sorce", "data.train.source"]),
        ("training.max_steps=many", ["training.max_steps", "'many'"]),
        ("training.max_steps=-1", ["training.max_steps", "greater than 0"]),
        ("training.precision=half", ["training.precision", "bfloat16"]),
        ("training.weight_decay=0.1", ["weight_decay", "adamw"]),
        ("training.learning_rate=nan", ["training.learning_rate"]),
        ("training=3", ["training must hold keys"]),
        ("training.max_steps.x=3", ["training.max_steps.x"]),
        ("max_steps", ["key=value"]),
        ("model.num_heads=3", ["model.num_heads (3) must divide d_model (16)"]),
        ("decoding.beam_size=0", ["decoding.beam_size"]),
        ("mesh.tensor=3", ["mesh.tensor", "number of devices, 1"]),
        ("data.train.target=valid.de", ["train.en has 101 lines", "valid.de has 13"]),
        ("data.train.source=absent.en", ["absent.en", "No such file"]),
        ("data.train.path=a.csv", ["data.train", "path", "source and target"]),
        ("data.train={path: a.csv, columns: [0, 1]}", ["data.train", "count from 1"]),
        ("output_dir=gs://bucket/run", ["checkpoint.dir"]),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny_config, tmp_path, command, override, words):
    command("train", tiny_config, override).refused(*words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"seed: 1\n\tmodel: {}", ["line 2"]),
        (b"seed: 1\nseed: 2", ["line 2", "seed appears twice"]),
        (b"", ["keys and values"]),
        (b"seed: 1", ["data.train.source"]),
        (b"seed: \xff", ["UTF-8"]),
        (b"seed: !!python/object/apply:os.getcwd []", ["line 1"]),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, command, text, words):
    (tmp_path / "a.yaml").write_bytes(text)
    command("train", tmp_path / "a.yaml").refused(*words)


KEYS = sorted(config_keys())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS) | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)
SOUND = {
    "seed": st.integers(0, 2**32 - 1),
    "training.learning_rate": st.floats(1e-9, 10),
    "training.remat": st.booleans(),
    "data.source_prefix": st.text("ab: #'\"é-1", min_size=1),
    "model.d_ff": st.integers(1, 9999),
    "decoding.length_penalty": st.floats(-5, 5),
}


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2), st.sampled_from(KEYS), st.text("[]{}:,&*!1a-' ."))
def test_any_config_is_taken_or_refused_in_one_line(tmp_path_factory, values, key, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    nested = {"data": {"train": "a.csv"}}
    for name, value in values.items():
        first, *rest = name.split(".")
        nested[first] = functools.reduce(lambda inner, part: {part: inner}, reversed(rest), value)
    path.write_text(yaml.safe_dump(nested, sort_keys=False))
    for overrides in ([], [f"{key}={text}"]):
        try:
            config = read_config(str(path), overrides)
        except tj.InputError as error:
            assert "\n" not in str(error) and len(str(error)) < 300
        else:
            assert validated(config.model_dump(mode="json")).model_dump() == config.model_dump()


@given(st.fixed_dictionaries({}, optional=SOUND))
def test_a_file_and_overrides_give_the_same_config(tmp_path_factory, values):
    path, values = tmp_path_factory.getbasetemp() / "sound.yaml", {"data.train": "a.csv", **values}
    path.write_text(yaml.safe_dump(unflatten_dict(values, sep=".")))
    config = read_config(str(path))
    assert config == read_config(None, [f"{key}={value}" for key, value in values.items()])
    assert all(operator.attrgetter(key)(config) == values[key] for key in values.keys() & SOUND.keys())
