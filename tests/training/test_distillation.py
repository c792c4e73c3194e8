import copy
import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close, assert_trees_equal, records, write_pairs
from tests.models import SIZES, VARIANTS, random_ids, random_model, random_variables
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.loading import read_config
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.runtime.sharding import SHARDING_RULES
from transformer_jax.tasks.teacher import require_same_vocabulary
from transformer_jax.training.setup import prepare_run
from transformer_jax.training.step_factory import StepFactory

SEGMENTS = np.array([[1, 1, 2, 2, 2], [1, 1, 1, 0, 0]])
PAIRS = tj.Batch(random_ids(2, 5), random_ids(2, 5, seed=1), random_ids(2, 5, seed=2), SEGMENTS, SEGMENTS)
TEXTS = PAIRS._replace(src=None, src_segments=None)


def language_model(seed=0, **options):
    model = tj.LanguageModel(tj.TransformerConfig(**SIZES | {"num_decoder_layers": 1} | options))
    return model, random_variables(model, TEXTS.tgt, seed=seed)


def small_transformer(seed=0, **options):
    return random_model(seed, num_decoder_layers=1, **options)


@pytest.fixture
def prepare(tiny_config):
    return lambda *settings: prepare_run(read_config(str(tiny_config), ["tokenizer={}", *settings]))


@pytest.mark.parametrize(
    ("make", "batch", "options"),
    [(small_transformer, PAIRS, {}), (language_model, TEXTS, {}), (language_model, TEXTS, {"logit_softcap": 1.0})],
)
def test_the_loss_mixes_the_cross_entropy_with_the_divergence_from_a_wider_teacher(make, batch, options):
    (model, variables), teacher = make(), tj.Teacher(*make(1, d_model=24, **options), weight=0.25, temperature=3.0)

    @jax.jit
    def results(teacher):
        inputs = (batch.tgt,) if batch.src is None else (batch.src, batch.tgt)
        segments = dict.fromkeys(["segments"] if batch.src is None else ["src_segments", "tgt_segments"], SEGMENTS)
        logits = model.apply(variables, *inputs, **segments), teacher(*inputs, **segments)
        return logits, tj.next_token_loss(model, variables, batch, None, teacher=teacher)

    logits, actual = results(teacher)
    student, target = (np.asarray(side, float)[SEGMENTS > 0] for side in logits)
    loss = -np.log(formulas.softmax(student)[np.arange(8), batch.labels[SEGMENTS > 0]]).mean()
    divergence = 9 * scipy.special.rel_entr(formulas.softmax(target / 3), formulas.softmax(student / 3)).sum(-1).mean()
    assert_trees_close(actual, (0.75 * loss + 0.25 * divergence, {"loss": loss, "kl_divergence": divergence}))


def test_a_step_takes_the_teacher_as_an_argument_and_holds_only_chunks_of_logits(monkeypatch):
    monkeypatch.setattr("transformer_jax.ops.cross_entropy._LOGITS_IN_A_CHUNK", 2 * 8 * 23)
    (model, variables), optimizer = language_model(), optax.sgd(1)
    state, step = tj.TrainState.create(variables["params"], optimizer), tj.make_train_step(model, optimizer)
    traced = jax.make_jaxpr(step)(state, TEXTS, tj.Teacher(*language_model(1)))
    assert "f32[8,23]" in str(traced) and "f32[2,5,23]" not in str(traced) and "f32[10,23]" not in str(traced)
    assert not any(np.shape(constant) == (16, 23) for constant in traced.consts)
    with pytest.raises(tj.InputError, match="must be a LanguageModel, not a Transformer"):
        step(state, TEXTS, tj.Teacher(*small_transformer()))
    with pytest.raises(tj.InputError, match=r"as a tj\.Teacher, not a dict"):
        step(state, TEXTS, variables)


@pytest.mark.slow
def test_a_sharded_run_resumes_only_with_its_teacher(trained_run, tiny_config, tmp_path, command, use_devices):
    use_devices(2)
    teacher, run = shutil.copytree(trained_run / "model", tmp_path / "teacher"), tmp_path / "run"
    start = ("train", tiny_config, "model={}", "tokenizer={}", f"training.init_from={trained_run}", "mesh.fsdp=2")
    start += ("model.dropout=0", "model.token_dropout=0")
    command(*start, f"training.teacher={teacher}", "training.max_steps=2").ok()
    first, second = (line["kl_divergence"] for line in records(run))
    assert abs(first) < 1e-5 and second > 1e-4  # The student starts as a copy of the teacher.

    moved = teacher.rename(tmp_path / "moved")
    assert "already finished" in command("train", run).ok().err
    command(*start, "training.max_steps=3").refused("cannot resume", "had a teacher;")
    command("train", run, "training.max_steps=3").refused("training.teacher", teacher)
    model, variables, tokenizer = tj.load(moved)
    tj.save(teacher, model, jax.tree.map(lambda weight: 2 * weight, variables), tokenizer)
    command("train", run, "training.max_steps=3").refused("cannot resume", "other weights")
    restored = tj.restore_run(run)
    with pytest.raises(tj.InputError, match="other weights"):
        restored.train_step(restored.state, PAIRS)
    command("train", run, "training.max_steps=3", f"training.teacher={moved}").ok()
    assert len(records(run, "kl_divergence")) == 3


def test_the_teacher_is_sharded_and_in_the_compute_dtype(prepare, trained_run, use_devices):
    use_devices(2)
    setup, _ = prepare(f"training.teacher={trained_run}", "training.precision=bfloat16", "training.teacher_weight=1")
    factory = StepFactory(setup.config, setup.bundle.model, tj.make_mesh(fsdp=2), SHARDING_RULES, [(8, 8)], False)
    teacher, _ = factory.place_teacher(setup.task, None)
    kernel = teacher.variables["params"]["decoder"]["layers_0"]["feed_forward"]["hidden"]["kernel"]
    assert (teacher.model.dtype, teacher.weight) == (jnp.bfloat16, 1)
    assert (kernel.dtype, kernel.addressable_shards[0].data.shape) == (jnp.bfloat16, (16, 64))
    assert setup.bundle.tokenizer.files() == tj.load(trained_run)[2].files()


def test_a_teacher_with_other_ids_or_another_prefix_is_refused(prepare, trained_run, tokenizer, tmp_path):
    sizes = dict.fromkeys(["src_vocab_size", "tgt_vocab_size"], tokenizer.vocab_size)
    tj.save(tmp_path / "other", *small_transformer(**sizes), tokenizer.with_source_prefix("The"))
    teacher = f"training.teacher={tmp_path / 'other'}"
    with pytest.raises(tj.InputError, match=r"student's vocabulary, but target id \d+ is '.+' in the teacher and '"):
        prepare(teacher, "model={}", f"training.init_from={trained_run}")
    assert prepare(teacher)[0].bundle.tokenizer.source_prefix == "The"
    with pytest.raises(tj.InputError, match="trained with the source prefix 'The'"):
        prepare(teacher, "data.source_prefix=A")
    with pytest.raises(tj.InputError, match=r"tokenizer\.extend cannot be combined"):
        prepare(teacher, "tokenizer.extend=true")


def test_a_teacher_with_the_same_ids_must_also_frame_its_texts_as_the_student_does(tokenizer):
    other_start = copy.copy(tokenizer.target)
    other_start.start_id = tokenizer.eos_id
    tagged = Languages(tag=">>{}<<", target_tag="source", targets=("de", "fr"))
    for changes, message in (({"target": other_start}, "its start_id is"), ({"languages": tagged}, "language tags")):
        with pytest.raises(tj.InputError, match=message):
            require_same_vocabulary(Bundle(None, {}, tokenizer.replace(**changes)), Bundle(None, {}, tokenizer), "")


def test_a_students_tokenizer_is_not_extended(prepare, pairs, tmp_path):
    import sentencepiece

    texts, prefix = [text for pair in pairs for text in pair], tmp_path / "lossy"
    options = {"vocab_size": 100, "character_coverage": 1.0, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix=prefix, **options)
    tokenizer = tj.Tokenizer.load(prefix.with_suffix(".model"))
    sizes = dict.fromkeys(["src_vocab_size", "tgt_vocab_size"], tokenizer.vocab_size)
    tj.save(tmp_path / "teacher", *small_transformer(**sizes), tokenizer)
    write_pairs(tmp_path / "train", [*pairs[:100], ("A piñata.", "Eine Piñata.")])
    start = ("model={}", f"training.init_from={tmp_path / 'teacher'}")
    assert prepare(*start)[0].bundle.tokenizer.vocab_size > tokenizer.vocab_size
    assert prepare(*start, f"training.teacher={tmp_path / 'teacher'}")[0].bundle.tokenizer.files() == tokenizer.files()


@pytest.mark.parametrize(("depth", "kept"), [(1, [0]), (2, [0, 4]), (3, [0, 2, 4])])
def test_a_shallower_model_starts_from_evenly_spaced_layers(prepare, tokenizer, tmp_path, depth, kept):
    sizes = dict.fromkeys(["src_vocab_size", "tgt_vocab_size"], tokenizer.vocab_size)
    model, variables = random_model(**VARIANTS["relative"], **sizes, num_decoder_layers=5)
    tj.save(tmp_path / "deep", model, variables, tokenizer)
    setup, weights = prepare("model={}", f"training.init_from={tmp_path / 'deep'}", f"model.num_decoder_layers={depth}")
    old = variables["params"]["decoder"]
    decoder = {name: old[name] for name in ("relative_bias", "final_norm")}
    decoder |= {f"layers_{new}": old[f"layers_{index}"] for new, index in enumerate(kept)}
    assert_trees_equal(weights, variables["params"] | {"decoder": decoder})
    assert setup.bundle.model.config == dataclasses.replace(model.config, num_decoder_layers=depth)
