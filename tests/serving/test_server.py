"""A real server on this machine, and real clients."""

import concurrent.futures
import os
import shutil
import signal
import socket
import threading
import time
import urllib.error

import httpx
import libretranslatepy
import pytest
from prometheus_client.parser import text_string_to_metric_families

import transformer_jax as tj
from tests.commands import finish, start
from transformer_jax.decoding import scheduler
from transformer_jax.serving import server
from transformer_jax.serving.workers import warnings_to_clients

TEXT = "The dog sees a cat."
QUERY = {"q": TEXT, "source": "en", "target": "de"}
LANGUAGES = ("--source-lang", "en", "--target-lang", "de")


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(item.name, *item.labels.values()): item.value for family in families for item in family.samples}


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
    expected = translator.translate(texts, format="html")
    fields = {"q": texts, "source": "en", "target": "de", "format": "html"}
    multipart = [(name, (None, item)) for name, value in fields.items() for item in (texts if name == "q" else [value])]
    for body in ({"json": fields}, {"data": fields}, {"files": multipart}):
        assert client.post("/translate", **body).json() == {"translatedText": expected}
    best, *others = (item.text for item in translator.n_best([TEXT], 3)[0])
    answer = client.post("/translate", json=QUERY | {"alternatives": 2}).json()
    assert answer == {"translatedText": best, "alternatives": others}
    assert samples(client)["translate_requests_total", "200"] == 4 and client.get("/health").json() == {"status": "ok"}
    described = client.get("/openapi.json").json()["paths"]["/translate"]["post"]
    assert "q" in described["requestBody"]["content"]["application/json"]["schema"]["required"]


def test_the_key_counts_in_a_header_of_any_case_and_guards_detection(serve):
    client = serve(api_key="sécret")
    for header, status in [("bearer sécret", 200), ("BEARER  sécret", 200), ("Basic sécret", 403), ("Bearer s", 403)]:
        assert client.post("/detect", json=QUERY, headers={"authorization": header.encode()}).status_code == status
    assert client.post("/detect", data={"q": "hello", "api_key": "no"}).json() == {"error": "Invalid API key"}


def test_clients_find_the_routes_that_they_probe(serve):
    client = serve(api_key="key")
    assert client.get("/spec").json()["info"]["title"] == "LibreTranslate"
    assert client.get("/openapi.json").json()["info"]["title"] == "transformer-jax"
    settings = client.get("/frontend/settings").json()
    assert (settings["charLimit"], settings["keyRequired"], settings["suggestions"]) == (2000, True, False)
    assert settings["language"]["target"] == {"code": "de", "name": "German"}
    for path in ("/health", "/languages", "/frontend/settings", "/spec", "/metrics", "/"):
        assert client.head(path).status_code == 200


def test_pages_of_other_sites_are_refused_unless_allowed(serve):
    client, allowed = serve(origins=["https://Shop.example:443/"]), "https://shop.example"
    port = client.base_url.port
    for headers, status in [
        ({"host": f"rebound.example:{port}"}, 403),
        ({"host": "localhost.example", "origin": "http://localhost.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://shop.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": f"http://127.0.0.1:{port}"}, 200),
        ({"host": f"localhost:{port}"}, 200),
        ({"host": f"[::1]:{port}"}, 200),
        ({"host": "shop.example"}, 200),  # From a reverse proxy.
    ]:
        answer = client.post("/detect", data={"q": TEXT}, headers=headers)
        assert answer.status_code == status and "access-control-allow-origin" not in answer.headers, headers
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for method, headers, status in [("OPTIONS", preflight, 200), ("POST", {}, 400)]:
        answer = client.request(method, "/translate", headers={"origin": allowed} | headers)
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, allowed)
    assert serve().get("/health", headers={"origin": allowed}).status_code == 403
    assert (
        serve(origins=["*"]).get("/health", headers={"origin": allowed}).headers["access-control-allow-origin"] == "*"
    )


def test_warnings_go_to_their_client_and_are_bounded(serve):
    client = serve()
    with warnings_to_clients():
        for _ in range(2):
            first, second = client.post("/translate", json=QUERY | {"alternatives": 9, "colour": 1}).json()["warnings"]
            assert "only 3 alternatives" in first and "'colour' has no effect" in second
        answer = client.post("/translate", json=QUERY | {f"f{number}": 1 for number in range(5000)})
        assert len(answer.content) < 1000 and answer.json()["warnings"][-1] == "and 4,990 more"
        assert "warnings" not in client.post("/translate", json=QUERY).json()


def test_fields_in_the_url_count(serve):
    answer = serve().post("/translate?source=en&alternatives=2", data={"q": TEXT, "target": "de-AT"}).json()
    assert len(answer["alternatives"]) == 2


def test_a_bad_request_is_told_the_cause(serve):
    client, as_json = serve(), {"content-type": "application/json"}
    as_parts = {"content-type": "multipart/form-data; boundary=b"}
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'.format
    cut_off = part("target", "de") + part("q", TEXT) + part("q", TEXT)
    for body, status, words in [
        ({"content": cut_off, "headers": as_parts}, 400, "closing boundary"),
        ({"content": cut_off + "--b\r\n", "headers": as_parts}, 400, "closing boundary"),
        ({"content": '{"q": "a", "q": "b", "target": "de"}', "headers": as_json}, 400, "'q' is given twice"),
        ({"content": "q=a&target=fr&target=de"}, 400, "'target' is given twice"),
        ({"json": QUERY, "params": {"q": "a"}}, 400, "'q' is given twice"),
        ({"json": {"q": TEXT}}, 400, "target: Field required"),
        ({"json": {"target": "de"}}, 400, "q: Field required"),
        ({"json": QUERY | {"q": [1]}}, 400, "a list of texts"),
        ({"json": QUERY | {"format": "pdf"}}, 400, "format"),
        ({"json": QUERY | {"alternatives": -1}}, 400, "alternatives"),
        ({"json": QUERY | {"target": "d" * 41}}, 400, "target: String should have at most 40"),
        ({"json": [TEXT]}, 400, "JSON object"),
        ({"content": "{", "headers": as_json}, 400, "not valid"),
        ({"content": "[" * 50_000, "headers": as_json}, 400, "not valid"),
        ({"content": rb'{"q": "\ud800", "target": "de"}', "headers": as_json}, 400, "q[0] is not valid UTF-8"),
        ({"content": b"q=%E4&target=de"}, 400, "UTF-8"),
        ({"content": TEXT, "headers": {"content-type": "text/plain"}}, 400, "content type"),
        ({"content": "x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"json": QUERY | {"q": "a" * 2001}}, 413, "2,001 characters"),
        ({"json": QUERY | {"q": [""] * 1001}}, 413, "1,001 texts"),
        ({"json": QUERY | {"q": "dog " * 200, "split_sentences": False}}, 413, "the limit is 120"),
        ({"content": iter([b"q=" + b"a" * 100_000])}, 413, "bytes"),
    ]:
        answer = client.post("/translate", **body)
        assert answer.status_code == status and words in answer.json()["error"], (body, answer.text)
    assert client.post(
        "/translate", json=QUERY | {"q": "dog " * 200, "split_sentences": False, "truncate": True}
    ).is_success
    assert client.post("/translate", json=QUERY).status_code == 200


def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_place(serve, translator, monkeypatch):
    expected, go, advance = translator.translate([TEXT])[0], threading.Event(), scheduler.Scheduler.advance
    monkeypatch.setattr(scheduler.Scheduler, "advance", lambda self: go.wait(60) and advance(self))
    client = serve(max_requests=2)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        patient = threads.submit(client.post, "/translate", json=QUERY)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as impatient:
            impatient.sendall(
                b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\nq=dog&target=de"
            )
            wait_for(lambda: samples(client)["translate_requests_in_progress",] == 2)
            refused = client.post("/translate", json=QUERY)
            assert refused.status_code == 429 and refused.headers["retry-after"]
        wait_for(lambda: samples(client).get(("translate_requests_total", "499")) == 1)
        assert samples(client)["translate_requests_in_progress",] == 1
        go.set()
        assert patient.result().json() == {"translatedText": expected}


def test_a_short_request_is_answered_beside_a_full_queue_of_long_ones(serve, monkeypatch):
    go, started, n_best = threading.Event(), [], tj.Translator.n_best

    def held(self, texts, *arguments, **options):
        if len(texts[0]) > 4000:
            started.append(texts)
            assert go.wait(120)
        return n_best(self, [TEXT], *arguments, **options)

    monkeypatch.setattr(tj.Translator, "n_best", held)
    client, long = serve(max_characters=5000, max_requests=6), QUERY | {"q": "犬" * 5000}
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        waiting = [threads.submit(client.post, "/translate", json=long) for _ in range(6)]
        wait_for(lambda: samples(client)["translate_requests_in_progress",] == 6)
        statuses = [client.post("/translate", json=query).status_code for query in (long, QUERY)]
        running = len(started)
        go.set()
        assert statuses == [429, 200] and running == 2
        assert [answer.result().status_code for answer in waiting] == [200] * 6


def connect(client, sent=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(sent)
    return connection


def is_dropped(connection):
    with connection:
        try:
            return connection.recv(1) == b""
        except ConnectionResetError:
            return True


def test_a_client_that_stalls_is_dropped_and_one_that_waits_for_its_answer_is_not(serve, monkeypatch):
    monkeypatch.setattr(server, "CLIENT_SECONDS", 1)
    go, n_best = threading.Event(), tj.Translator.n_best
    monkeypatch.setattr(tj.Translator, "n_best", lambda *given, **named: go.wait(60) and n_best(*given, **named))
    client, head = serve(), b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n"
    with connect(client, head + b"q=dog&target=de") as patient:
        assert all([*map(is_dropped, [connect(client, sent) for sent in (b"", head[:20], head + b"q=dog")])])
        go.set()
        assert patient.recv(12) == b"HTTP/1.1 200"


def test_idle_connections_make_way_for_new_ones(serve, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 5)
    monkeypatch.setattr(server, "CLIENT_SECONDS", 600)
    client = serve()
    idle = [connect(client) for _ in range(20)]
    assert client.get("/health").status_code == 200 and all(map(is_dropped, idle[:15]))
    for connection in idle:
        connection.close()


def test_a_client_that_never_reads_does_not_keep_the_server_from_stopping(serve, monkeypatch):
    monkeypatch.setattr(server, "SHUTDOWN_SECONDS", 0.1)
    monkeypatch.setattr(server, "CLIENT_SECONDS", 600)
    is_blocked, pause = threading.Event(), server.Connection.pause_writing
    monkeypatch.setattr(server.Connection, "pause_writing", lambda self: (pause(self), is_blocked.set()))
    client = serve()
    with connect(client, b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2000):
        assert is_blocked.wait(60)
        (stopping := threading.Thread(target=client.server.stop)).start()
        stopping.join(60)
        assert not stopping.is_alive()


def test_until_the_models_are_ready_every_route_answers_503(trained_run, command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, answers = free.getsockname()[1], []

    def load(*_, **__):
        answers.extend(httpx.get(f"http://127.0.0.1:{port}/{path}").status_code for path in ("health", "languages"))
        raise tj.InputError("no further")

    monkeypatch.setattr(tj.Translator, "load", load)
    command("serve", trained_run, "--port", port).refused("no further")
    assert answers == [503, 503]


def test_a_failure_is_logged_without_the_text(serve, monkeypatch):
    logged = []
    monkeypatch.setattr("transformer_jax.serving.api.log.error", lambda *parts: logged.append(parts))
    monkeypatch.setattr(tj.Translator, "n_best", lambda self, texts, *_, **__: {}[texts[0]])
    assert serve().post("/translate", json=QUERY).status_code == 500
    assert "KeyError" in str(logged) and "dog" not in str(logged)


def test_what_stops_the_start_is_named(trained_run, command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command("serve", trained_run, "--port", taken.getsockname()[1]).refused("in use", "--port")
    command("serve", trained_run, "--port", 0).refused("does not store", "--source-lang and --target-lang")
    command("serve", trained_run, "--port", 0, *LANGUAGES, "--beam-size", 0).refused("beam_size")
    command("serve", trained_run, "--port", 0, "--allow-origin", "example.org").refused("https://example.org")
    monkeypatch.setenv("TRANSFORMER_JAX_API_KEY", "")
    command("serve", trained_run).refused("is empty")


@pytest.mark.slow
def test_the_command_serves_on_four_devices_logs_no_text_and_finishes_on_sigterm(trained_run, translator, pairs):
    texts = [source for source, _ in pairs[:60]]
    flags = ("--port", 0, "--batch-size", 1, "--beam-size", 1)
    process = start("serve", trained_run, *LANGUAGES, *flags, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    try:
        url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with httpx.Client(base_url=url, timeout=120) as client, concurrent.futures.ThreadPoolExecutor() as threads:
            assert client.post("/translate?q=dog&target=de&alternatives=9").json()["warnings"]
            answer = threads.submit(client.post, "/translate", json=QUERY | {"q": texts})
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
        assert page.title() == "transformer-jax" and not errors and all(item.startswith(url) for item in requests)
