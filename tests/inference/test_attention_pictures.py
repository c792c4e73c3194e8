import shutil
import xml.etree.ElementTree as ET

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import formulas
from transformer_jax.inference.attention_maps import AttentionMap, attention_maps, render
from transformer_jax.inference.load_model import load_bundle

TOKENS = ["</script><script>document.title='run'</script>", "$x$", "狗", "<b>&amp;", "$\\frac$"]
MAPS = [AttentionMap("Cross attention", TOKENS, TOKENS, formulas.softmax(np.random.RandomState(0).randn(2, 3, 5, 5)))]


def test_the_maps_are_the_models_weights_and_bytes_are_labelled_with_their_character(trained_run):
    bundle = load_bundle(trained_run)
    encoder, decoder, cross = attention_maps(bundle, "A dog 狗", "Ein Hund")
    config, params = bundle.model.config, jax.device_get(bundle.variables["params"])
    x = formulas.embed(config, params, "src_embedding", bundle.tokenizer.encode("A dog 狗"))
    _, expected = formulas.attention(config, params["encoder"]["layers_0"]["self_attention"], x, x)
    np.testing.assert_allclose(encoder.weights[0], expected, atol=1e-5)
    assert encoder.keys == ["A", "dog", "▁", "狗 1/3", "狗 2/3", "狗 3/3", "</s>"]
    assert (decoder.keys, cross.queries) == (["<s>", "Ein", "Hund"], ["Ein", "Hund", "</s>"])
    assert not np.triu(decoder.weights, 1).any() and cross.weights.shape == (1, 4, 3, 7)


def test_tokens_are_text_in_an_svg():
    assert set(TOKENS) <= {element.text for element in ET.fromstring(render(MAPS, "svg")).iterfind(".//{*}text")}


def test_a_picture_that_would_lack_tokens_or_glyphs_is_refused(trained_run, monkeypatch):
    with pytest.raises(tj.InputError, match=r"no installed font has .*SVG or HTML"):
        render([MAPS[0]._replace(keys=["\U000e0fff"] * 5)], "png")
    monkeypatch.setattr("transformer_jax.inference.attention_maps._MAX_TOKENS", 6)
    bundle = load_bundle(trained_run)._replace(decoding=tj.DecodingOptions(beam_size=1, min_length=8))
    with pytest.raises(tj.InputError, match=r"at most 6 tokens a side, and the translation has"):
        attention_maps(bundle, "A dog.")


def test_the_command_draws_a_png_and_refuses_bad_arguments(trained_run, tmp_path, command):
    command("attention", trained_run, "A $x$ dog <script>", "-o", tmp_path / "a.png", "--layer", 1, "--head", 2).ok()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    command("attention", trained_run, "A dog.", "--target", "Ein Hund.", "--head", 5, "-o", tmp_path / "a.svg").refused(
        "--head", "1 to 4"
    )
    command("attention", trained_run, "A dog.", "-o", tmp_path / "a.jpg").refused("a.jpg", ".svg")
    command("attention", trained_run, "dog " * 200, "-o", tmp_path / "a.svg").refused("at most 120 tokens")


@pytest.mark.browser
def test_the_page_shows_the_chosen_layer_and_head_and_runs_no_token(tmp_path):
    from playwright.sync_api import sync_playwright

    (tmp_path / "a.html").write_bytes(render(MAPS, "html"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "a.html").as_uri())

        def shown_weights():
            titles = page.locator("td").evaluate_all("cells => cells.map(cell => cell.title)")
            return np.array([float(title.rpartition(": ")[2]) for title in titles]).reshape(5, 5)

        np.testing.assert_allclose(shown_weights(), MAPS[0].weights[1].mean(axis=0), atol=2e-3)
        page.select_option("#layer", "1")
        page.select_option("#head", "3")
        np.testing.assert_allclose(shown_weights(), MAPS[0].weights[0, 2], atol=1e-3)
        assert (
            page.locator("th[scope=row]").all_inner_texts() == page.locator("th[scope=col]").all_inner_texts() == TOKENS
        )
        assert page.title() == "Attention" and not errors and len(requests) == 1
