import gzip
import json
import subprocess
import sys

import pytest

from tests.commands import finish, records, start, write_pairs
from transformer_jax.cli import lines as cli_lines

DOG, MAN = "The dog sees a cat.", "A man has heard the goat."


def test_one_line_comes_out_for_each_line_in(trained_run, translator, command, monkeypatch):
    monkeypatch.setattr(cli_lines, "_CHUNK_LINES", 3)
    text = f"\ufeff{DOG}\r\n\n  \n{'dog ' * 3000}\nThe man\u2028sees\ra cat.\n{MAN}"
    result = command("translate", trained_run, "--raw", stdin=text.encode()).ok()
    dog, blank, spaces, long, odd, man, end = result.out.split("\n")
    assert (
        [dog, man] == translator.translate([DOG, MAN], batch_size=7) and long and odd and blank == spaces == end == ""
    )
    assert "warning: line 4: the source is cut to 120 tokens" in result.err


def test_gzipped_files_and_n_best_as_json_lines(trained_run, translator, tmp_path, command):
    (tmp_path / "in.gz").write_bytes(gzip.compress(f"{DOG}\n".encode()))
    command(
        "translate", trained_run, "--input", tmp_path / "in.gz", "--output", tmp_path / "out.gz", "--n-best", 4
    ).ok()
    record = json.loads(gzip.decompress((tmp_path / "out.gz").read_bytes()))
    assert record["line"] == 1 and [hypothesis["text"] for hypothesis in record["hypotheses"]] == [
        hypothesis.text for hypothesis in translator.n_best([DOG], 4)[0]
    ]
    assert {*record["hypotheses"][0]} == {"text", "ids", "score", "token_scores", "log_probability", "hit_cap", "flags"}


def test_a_glossary_and_prefixes_come_from_files(trained_run, tmp_path, command):
    (tmp_path / "terms").write_bytes("\ufeffdog\tKöter \r\n\r\n".encode())
    (tmp_path / "starts").write_text("Heute\n")
    files = ["--glossary", tmp_path / "terms", "--prefixes", tmp_path / "starts"]
    output = command("translate", trained_run, *files, stdin=DOG.encode()).ok().out
    assert output.startswith("Heute") and "Köter" in output
    command("translate", trained_run, *files, stdin=b"a\nb\n").refused("starts", "one line for each")
    (tmp_path / "terms").write_text("dog\tHund\ncat,Katze\n")
    command("translate", trained_run, *files).refused("terms, line 2", "tab")


def test_a_failed_run_leaves_the_output_as_it_was(trained_run, tmp_path, command, monkeypatch):
    monkeypatch.setattr(cli_lines, "_CHUNK_LINES", 1)
    (output := tmp_path / "out.de").write_text("kept")
    command("translate", trained_run, "-o", output, stdin=b"A dog.\ngr\xfcn\n").refused(
        "standard input, line 2", "UTF-8"
    )
    command("translate", trained_run, "-o", output, "-i", output).refused("would replace")
    command("translate", tmp_path / "absent", "-o", output).refused("absent")
    assert output.read_text() == "kept" and list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--beam-size", "0"], ["beam_size"]),
        (["--beam-size", "x"], ["--beam-size"]),
        (["--beam-size", "2", "--top-p", "0.9"], ["beam_size", "top_p"]),
        (["--n-best", "0"], ["--n-best"]),
        (["--beams", "2"], ["--beams"]),
        (["--input", "absent.en"], ["absent.en"]),
        (["--output", "."], ["cannot write"]),
        (["--mesh", "wide"], ["--mesh"]),
        (["--mesh", "wide=1"], ["--mesh"]),
        (["--mesh", "tensor=3"], ["number of devices"]),
    ],
)
def test_a_mistake_is_one_line(trained_run, command, arguments, words):
    command("translate", trained_run, *arguments).refused(*words)


def test_a_slow_pipe_gets_each_answer_before_it_sends_the_next_line(trained_run, translator):
    process = start("translate", trained_run, stdin=subprocess.PIPE, encoding="utf-8")
    for source in (DOG, MAN):
        print(source, file=process.stdin, flush=True)
        assert process.stdout.readline() == translator.translate([source])[0] + "\n"
    assert finish(process) == (0, "", "")


def test_an_endless_stream_is_read_only_a_little_ahead():
    read = []
    chunks = cli_lines.chunked((read.append(number) or number for number in range(10**9)), 10, is_interactive=False)
    assert [next(chunks), next(chunks)] == [list(range(10)), list(range(10, 20))] and len(read) <= 31


def test_every_reference_counts(trained_run, tmp_path, command):
    source, first = trained_run / "split/valid.source", trained_run / "split/valid.target"
    second, outputs = tmp_path / "second.de", command("translate", trained_run, "--raw", "--input", source).ok().out
    second.write_text("".join(line if n % 2 else "Nichts.\n" for n, line in enumerate(outputs.splitlines(True))))
    arguments = ("evaluate", trained_run, "--source", source, "--reference", first, "--reference", second, "--json")
    report = json.loads(command(*arguments).ok().out)
    scorer = [sys.executable, "-m", "sacrebleu", first, second, "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.run(scorer, input=outputs, capture_output=True, text=True, check=True).stdout)
    assert (report["bleu"], report["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert "nrefs:2" in report["bleu_signature"]
    second.write_text("Nichts.\n")
    command(*arguments).refused("second.de has 1")


def test_validation_evaluate_and_the_sacrebleu_command_agree(trained_run, tmp_path, command):
    source, reference = trained_run / "split/valid.source", trained_run / "split/valid.target"
    report = json.loads(
        command("evaluate", trained_run, "--source", source, "--reference", reference, "--json").ok().out
    )
    outputs = command("translate", trained_run, "--raw", "--input", source).ok().out
    scorer = [sys.executable, "-m", "sacrebleu", reference, "-m", "bleu", "chrf", "-w", "6"]
    bleu, chrf = json.loads(subprocess.run(scorer, input=outputs, capture_output=True, text=True, check=True).stdout)
    assert (report["bleu"], report["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert report["bleu_signature"] == bleu["signature"]
    assert report["bleu"] == max(record["valid_bleu"] for record in records(trained_run, "valid_bleu"))

    command("average", trained_run, tmp_path / "mean").ok()
    compared = command(
        "evaluate",
        trained_run,
        "--source",
        source,
        "--reference",
        reference,
        "--confidence",
        "--compare",
        tmp_path / "mean",
    ).ok()
    assert f"BLEU {report['bleu']:.2f} ± " in compared.out and compared.out.count(", p = ") == 2


def test_evaluate_scores_the_bare_model_unless_told_otherwise(trained_run, translator, tmp_path, command):
    text = f"{DOG} {MAN} {DOG}"
    source, target = write_pairs(tmp_path / "a", [(text, translator.translate([text])[0])])
    arguments = ("evaluate", trained_run, "--source", source, "--reference", target)
    bare, whole = command(*arguments).ok().out, command(*arguments, "--no-raw").ok().out
    assert "bare model" in bare and "BLEU 100" not in bare and "BLEU 100" in whole and "bare model" not in whole


def test_score_writes_each_pairs_log_probability(trained_run, translator, tmp_path, command):
    source, target = write_pairs(tmp_path / "a", [(DOG, "Der Hund sieht eine Katze."), (DOG, "Katze Katze.")])
    right, wrong = map(
        json.loads, command("score", trained_run, "--source", source, "--target", target).ok().out.splitlines()
    )
    assert right["score"] == translator.score([DOG], ["Der Hund sieht eine Katze."])[0].score > wrong["score"]
    write_pairs(tmp_path / "a", [("dog " * 200, "Hund")])
    command("score", trained_run, "--source", source, "--target", target).refused("line 1", "--truncate")
