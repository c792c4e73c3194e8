"""A server's cold start, its speed and latency beside our speed on a file, and then minutes of overload.

The clients share the machine with the server. Every answer is compared with what `Translator` gives.
"""

import argparse
import asyncio
import collections
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from measuring import in_new_process, print_machine, print_table, timed

from transformer_jax.data.readers.text import read_lines

MAX_REQUESTS, LONG_REQUEST_CHARACTERS = 64, 20_000


def translate_in_process(args, sentences):
    """The translations, and sentences/s once all is compiled."""
    import transformer_jax as tj
    from transformer_jax.cli.process import tune_process

    tune_process()
    warnings.simplefilter("ignore")
    translator = tj.Translator.load(args.model, source_prefix=args.source_prefix)
    options = {"beam_size": args.beam_size, "max_source_tokens": args.max_source_tokens}
    translator.warm_up(**options | {"max_source_tokens": args.max_source_tokens or 64})
    translator.translate(sentences, **options)  # Compiles the searches that a failed output check starts.
    outputs, seconds = timed(lambda: translator.translate(sentences, **options))
    return dict(zip(sentences, outputs, strict=True)), len(sentences) / seconds


class Client:
    """HTTP by hand, because a library's client would take a good part of a core."""

    def __init__(self, port):
        self.port, self.streams = port, None

    async def send(self, body):
        self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        self.streams[1].write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    async def post(self, body):
        await self.send(body)
        head = (await self.streams[0].readuntil(b"\r\n\r\n")).decode()
        size = int(head.partition("content-length: ")[2].split()[0])
        return int(head.split()[1]), json.loads(await self.streams[0].readexactly(size))

    def hang_up(self):
        if self.streams:
            self.streams[1].close()
        self.streams = None


def request(texts):
    return json.dumps({"q": texts, "source": "en", "target": "de"})


async def steady(port, expected, clients, count):
    sentences, latencies, wrong = itertools.islice(itertools.cycle(expected), count), [], []

    async def work(client):
        for sentence in sentences:
            start = time.perf_counter()
            _, answer = await client.post(request(sentence))
            latencies.append(time.perf_counter() - start)
            wrong.append(answer.get("translatedText") != expected[sentence])
        client.hang_up()

    start = time.perf_counter()
    await asyncio.gather(*(work(Client(port)) for _ in range(clients)))
    return count / (time.perf_counter() - start), np.percentile(latencies, [50, 99]) * 1000, sum(wrong)


async def beside_long_requests(port, expected, count):
    """The latencies of one client's sentences, while long requests fill their queue."""
    text = " ".join(itertools.islice(itertools.cycle(expected), 1000))[:LONG_REQUEST_CHARACTERS]
    others = [Client(port) for _ in range(MAX_REQUESTS)]
    for other in others:
        await other.send(request(text))
    result = await steady(port, expected, 1, count)
    for other in others:
        other.hang_up()
    return result


def after_compiling(measure, server, cache):
    """The result of the first pass in which the server has compiled nothing."""
    while True:
        files, result = len([*Path(cache).iterdir()]), asyncio.run(measure())
        while psutil.Process(server.pid).cpu_percent(0.5) > 10:
            pass
        if len([*Path(cache).iterdir()]) == files:
            return result


async def overload(port, expected, minutes, server):
    """Twice as many clients as the queue holds. Some hang up, and some send a bad or oversized request."""
    counts, sentences, end = collections.Counter(), list(expected), time.monotonic() + 60 * minutes

    async def work(client, draw):
        while time.monotonic() < end:
            texts, kind = draw.sample(sentences, draw.choice([1, 1, 1, 8])), draw.random()
            if kind < 0.1:
                await client.send(request(texts))
                await asyncio.sleep(draw.random())
                client.hang_up()
                counts["hung up"] += 1
                continue
            body, right = ("{", 400) if kind < 0.12 else (request("a" * 30_000), 413) if kind < 0.14 else (None, 200)
            try:
                status, answer = await asyncio.wait_for(client.post(body or request(texts)), 120)
            except (OSError, EOFError):
                counts["LOST"] += 1
                client.hang_up()
                continue
            is_right = status == right and (status != 200 or answer["translatedText"] == [*map(expected.get, texts)])
            counts[f"status {status}" if is_right or status == 429 else "WRONG"] += 1
            await asyncio.sleep(status == 429)
        client.hang_up()

    async def watch():
        for minute in range(1, int(minutes) + 1):
            await asyncio.sleep(60)
            print(f"minute {minute}: {psutil.Process(server.pid).memory_info().rss / 1e9:.3f} GB", flush=True)

    await asyncio.gather(watch(), *(work(Client(port), random.Random(seed)) for seed in range(2 * MAX_REQUESTS)))
    print_table(("Outcome", "Requests"), sorted(({"LOST": 0, "WRONG": 0} | counts).items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("--source-prefix")
    parser.add_argument("--beam-size", type=int, default=4)
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--singles", type=int, default=100, help="requests of the client that is alone")
    parser.add_argument("--minutes", type=float, default=0, help="of overload")
    parser.add_argument("--max-source-tokens", type=int, help="a lower limit leaves the server less to compile")
    args = parser.parse_args()
    print_machine()
    sentences = list(dict.fromkeys(read_lines(args.source)))[: args.sentences]
    expected, file_speed = in_new_process(translate_in_process, args, sentences)
    flags = f"--port 0 --source-lang en --target-lang de --max-requests {MAX_REQUESTS}".split()
    flags += ["--beam-size", str(args.beam_size)]
    flags += ["--max-source-tokens", str(args.max_source_tokens)] if args.max_source_tokens else []
    flags += ["--source-prefix", args.source_prefix] if args.source_prefix else []
    command, start = [sys.executable, "-m", "transformer_jax", "serve", args.model, *flags], time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as cache,
        subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        ) as server,
    ):
        try:
            for words in ("Starting on", "Serving on"):
                port = int(next(line for line in server.stderr if line.startswith(words)).rpartition(":")[2])
                print(f"{words} its port after {time.perf_counter() - start:.1f} s", flush=True)
            asyncio.run(steady(port, expected, 1, 1))
            print(f"Cold start: the first translation came after {time.perf_counter() - start:.1f} s", flush=True)
            alone = functools.partial(steady, port, expected, 1, args.singles)
            beside = functools.partial(beside_long_requests, port, expected, args.singles)
            results = {
                "1, just after the start": asyncio.run(alone()),
                "1": after_compiling(alone, server, cache),
                "32": after_compiling(functools.partial(steady, port, expected, 32, len(sentences)), server, cache),
                f"1, beside {MAX_REQUESTS} long requests": after_compiling(beside, server, cache),
            }
            rows = [("a file", f"{file_speed:.1f}", "100%", "", "", "")]
            for clients, (speed, latencies, wrong) in results.items():
                rows.append((clients, f"{speed:.1f}", f"{speed / file_speed:.0%}", *map(round, latencies), wrong))
            print_table(
                ("Clients", "Sentences/s", "Relative to a file", "Median, ms", "99th percentile", "Wrong"), rows
            )
            if args.minutes:
                asyncio.run(overload(port, expected, args.minutes, server))
        finally:
            server.terminate()
        print(f"The server ended with status {server.wait()}, and logged {server.stderr.read()!r}")


if __name__ == "__main__":
    main()
