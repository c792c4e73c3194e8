"""A real server on this machine, and real clients."""

import concurrent.futures
import contextlib
import shutil
import signal
import socket
import threading
import time
import urllib.error

import httpx
import libretranslatepy
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import transformer_jax as tj
from tests.commands import finish, start
from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.decoding import scheduler
from transformer_jax.serving.app import Settings, make_app
from transformer_jax.serving.models import ServedModel, languages_of, model_for
from transformer_jax.serving.server import bind
from transformer_jax.serving.workers import warnings_to_clients

TEXT = "The dog sees a cat."
ASKED = {"q": TEXT, "source": "en", "target": "de"}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve(translator):
    def started(model=None, **settings):
        models = [model or ServedModel(translator, labels=("en", "de"))]
        app = make_app(models, Settings(**{"max_characters": 2000, "max_requests": 8} | settings))
        bound, server = (
            stack.enter_context(bind("127.0.0.1", 0)),
            uvicorn.Server(uvicorn.Config(app, log_level="error")),
        )
        bound.listen()
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        stack.callback(lambda: (setattr(server, "should_exit", True), thread.join()))
        return stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{bound.getsockname()[1]}", timeout=120))

    with contextlib.ExitStack() as stack:
        yield started


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(own.name, *own.labels.values()): own.value for family in families for own in family.samples}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_libretranslates_client_works_and_needs_the_key(serve, translator):
    url = str(serve(api_key="sécret").base_url)
    client = libretranslatepy.LibreTranslateAPI(url, "sécret")
    assert [client.translate(TEXT, "en", "de")] == translator.translate([TEXT])
    assert client.languages() == [
        {"code": "de", "name": "German", "targets": []},
        {"code": "en", "name": "English", "targets": ["de"]},
    ]
    for key in (None, "wrong"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            libretranslatepy.LibreTranslateAPI(url, key).translate(TEXT, "en", "de")


def test_json_and_both_kinds_of_form_give_what_the_translator_does(serve, translator):
    client, texts = serve(), [f"{TEXT}  A man calls {{name}}.\n", "", "<b>The dog</b> sees a cat."]
    expected = translator.translate(texts, split_sentences=True, protect=True, format="html")
    fields = {"q": texts, "source": "auto", "target": "tlh", "format": "html"}
    multipart = [(name, (None, own)) for name, value in fields.items() for own in (texts if name == "q" else [value])]
    for body in ({"json": fields}, {"data": fields}, {"files": multipart}):
        assert client.post("/translate", **body).json() == {"translatedText": expected}
    best, *others = (own.text for own in translator.n_best([TEXT], 3)[0])
    answer = client.post("/translate", json=ASKED | {"alternatives": 2}).json()
    assert answer == {"translatedText": best, "alternatives": others}
    assert samples(client)["translate_requests_total", "200"] == 4 and client.get("/health").json() == {"status": "ok"}
    described = client.get("/openapi.json").json()["paths"]["/translate"]["post"]
    assert "q" in described["requestBody"]["content"]["application/json"]["schema"]["required"]


def test_warnings_go_to_their_client(serve):
    client, asked = serve(), ASKED | {"q": f"{TEXT} " * 7, "split_sentences": False, "colour": 1}
    with warnings_to_clients():
        for _ in range(2):
            first, second = client.post("/translate", json=asked).json()["warnings"]
            assert "leave out most" in first and "'colour' has no effect" in second
        assert "warnings" not in client.post("/translate", json=ASKED).json()


def test_fields_in_the_address_count_and_those_that_cannot_act_are_named(serve, translator):
    client = serve()
    with warnings_to_clients():
        answer = client.post("/translate?source=fr&alternatives=9", data={"q": TEXT, "target": "de-AT"}).json()
    assert len(answer["alternatives"]) == 3
    assert answer["warnings"] == [
        "the server's --beam-size allows only 3 alternatives",
        "'fr' has no effect: the model is served for en",
    ]


def test_a_bad_request_is_told_the_cause(serve):
    client, as_json = serve(), {"content-type": "application/json"}
    for body, status, words in [
        ({"json": {"target": "de"}}, 400, "q: Field required"),
        ({"json": ASKED | {"q": [1]}}, 400, "a list of texts"),
        ({"json": ASKED | {"format": "pdf"}}, 400, "format"),
        ({"json": ASKED | {"alternatives": -1}}, 400, "alternatives"),
        ({"json": ASKED | {"target": "d" * 41}}, 400, "target: String should have at most 40"),
        ({"json": [TEXT]}, 400, "JSON object"),
        ({"content": "{", "headers": as_json}, 400, "not valid"),
        ({"content": "[" * 50_000, "headers": as_json}, 400, "not valid"),
        ({"content": rb'{"q": "\ud800", "target": "de"}', "headers": as_json}, 400, "q[0] is not valid UTF-8"),
        ({"content": b"q=%E4&target=de"}, 400, "UTF-8"),
        ({"content": TEXT, "headers": {"content-type": "text/plain"}}, 400, "content type"),
        ({"content": "x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"json": ASKED | {"q": "a" * 2001}}, 413, "2,001 characters"),
        ({"json": ASKED | {"q": [""] * 1001}}, 413, "1,001 texts"),
        ({"json": ASKED | {"q": "dog " * 200, "split_sentences": False}}, 413, "120 tokens"),
        ({"content": iter([b"q=" + b"a" * 100_000])}, 413, "bytes"),
    ]:
        answer = client.post("/translate", **body)
        assert answer.status_code == status and words in answer.json()["error"], (body, answer.text)
    assert client.post("/translate", json=ASKED).status_code == 200


def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_place(serve, translator, monkeypatch):
    expected, go, advance = translator.translate([TEXT])[0], threading.Event(), scheduler.Scheduler.advance
    monkeypatch.setattr(scheduler.Scheduler, "advance", lambda self: go.wait(60) and advance(self))
    client = serve(max_requests=2)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        patient = threads.submit(client.post, "/translate", json=ASKED)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as impatient:
            impatient.sendall(b"POST /translate HTTP/1.1\r\nHost: a\r\nContent-Length: 15\r\n\r\nq=dog&target=de")
            wait_for(lambda: samples(client)["translate_requests_in_progress",] == 2)
            refused = client.post("/translate", json=ASKED)
            assert refused.status_code == 429 and refused.headers["retry-after"]
        wait_for(lambda: samples(client).get(("translate_requests_total", "499")) == 1)
        assert samples(client)["translate_requests_in_progress",] == 1
        go.set()
        assert patient.result().json() == {"translatedText": expected}


def test_a_failure_is_logged_without_the_text(serve, monkeypatch):
    logged = []
    monkeypatch.setattr("transformer_jax.serving.app.log.error", lambda *parts: logged.append(parts))
    monkeypatch.setattr(tj.Translator, "n_best", lambda self, texts, *_, **__: {}[texts[0]])
    assert serve().post("/translate", json=ASKED).status_code == 500
    assert "KeyError" in str(logged) and "dog" not in str(logged)


def test_each_direction_finds_its_model(trained_run):
    def model(**languages):
        module, variables, tokenizer = tj.load(trained_run)
        tokenizer.languages = Languages(**languages)
        return ServedModel(tj.Translator(module, variables, tokenizer))

    many = model(source_tag="first", sources=("eng_Latn", "zho_Hans", "zho_Hant"), targets=("eng_Latn", "fra_Latn"))
    models = [anything := model(), german := model(sources=("en",), targets=("de",)), many]
    routes = {("en", "de"): german, ("auto", "de"): german, ("zh-TW", "fr"): many, ("en", "ja"): anything}
    for direction, expected in routes.items():
        assert model_for(models, *direction) is expected
    listed = {own.code: own.targets for own in languages_of(models)}
    assert listed == {"de": [], "en": ["de", "fr"], "fr": [], "zh-Hans": ["en", "fr"], "zh-Hant": ["en", "fr"]}
    for own, direction, words in [
        ([many], ("auto", "fr"), "not detected"),
        ([german, model(sources=("fr",), targets=("de",))], ("auto", "de"), "one of en, fr"),
        ([german], ("en", "fr"), "it has de"),
        (models[1:], ("de", "en"), "no model"),
    ]:
        with pytest.raises(tj.InputError, match=words):
            model_for(own, *direction)


def test_what_stops_the_start_is_named(trained_run, command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command("serve", trained_run, "--port", taken.getsockname()[1]).refused("in use", "--port")
    command("serve", trained_run, "--port", 0, "--beam-size", 0).refused("beam_size")
    monkeypatch.setenv("TRANSFORMER_JAX_API_KEY", "")
    command("serve", trained_run).refused("is empty")


@pytest.mark.slow
def test_the_command_binds_this_machine_logs_no_text_and_finishes_on_sigterm(trained_run, translator, pairs):
    texts = [source for source, _ in pairs] * 3
    flags = ("--port", 0, "--batch-size", 1, "--beam-size", 1, "--max-characters", 10**5)
    process = start("serve", trained_run, *flags)
    try:
        url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with httpx.Client(base_url=url, timeout=120) as client, concurrent.futures.ThreadPoolExecutor() as threads:
            assert client.post("/translate?q=dog", json=ASKED | {"q": f"{TEXT} " * 7, "split_sentences": False})
            answer = threads.submit(client.post, "/translate", json=ASKED | {"q": texts})
            wait_for(lambda: samples(client)["translate_requests_in_progress",] or answer.done())
            process.send_signal(signal.SIGTERM)
            assert answer.result().json()["translatedText"] == translator.translate(texts, beam_size=1)
        assert finish(process) == (0, "", "")
    finally:
        process.kill()


@pytest.mark.browser
def test_the_page_translates_and_shows_markup_as_text(serve, translator):
    from playwright.sync_api import expect, sync_playwright

    url, text = str(serve(api_key="key").base_url), "The <b>dog</b> sees a cat.<img src=x onerror='document.title=1'>"
    [expected] = translator.translate([text], format="html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        expect(page.locator("#target")).to_have_text("German")
        page.locator("#text").fill(text)
        page.get_by_label("The text is HTML").check()
        page.get_by_role("button").click()
        expect(page.locator("#messages")).to_contain_text("API key")
        page.get_by_label("API key").fill("key")
        page.get_by_role("button").click()
        expect(page.locator("#translation")).to_have_text(expected, timeout=120_000)
        assert page.title() == "transformer-jax" and not errors and all(own.startswith(url) for own in requests)
