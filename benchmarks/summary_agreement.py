"""A real summarizer against transformers, each with the model's own generation defaults, in float32.

An article is as many consecutive lines of a news text as make 200 tokens; the articles are spread over the file.
"""

import argparse
import json
from pathlib import Path

from measuring import in_new_process, print_table

ARTICLE_TOKENS = 200


def make_articles(name, path, count):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines, articles = path.read_text(encoding="utf-8").split("\n"), []
    for number in range(count):
        article = ""
        for line in lines[number * len(lines) // count :]:
            article = f"{article} {line}".strip()
            if len(tokenizer(article).input_ids) >= ARTICLE_TOKENS:
                break
        articles.append(article)
    return articles


def with_transformers(name, articles):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, results = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), []
    for article in articles:
        inputs = tokenizer(article, return_tensors="pt")
        output = model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
        ids = output.sequences[0, 1:].tolist()
        text, score = tokenizer.decode(ids, skip_special_tokens=True), output.sequences_scores.item()
        results.append({"source_tokens": inputs.input_ids.shape[1], "ids": ids, "text": text, "score": score})
    return results


def with_ours(name, articles):
    import transformer_jax as tj

    return tj.Translator.load(name, precision="float32").search(articles, raw=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="news, with one sentence per line")
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--articles", type=int, default=10)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps transformers' outputs for the next run")
    args = parser.parse_args()

    articles = in_new_process(make_articles, args.model, args.text, args.articles)
    job, cache = [args.model, articles], args.cache
    stored = json.loads(cache.read_text()) if cache and cache.exists() else {}
    theirs = stored["outputs"] if stored.get("task") == job else in_new_process(with_transformers, *job)
    if cache:
        cache.write_text(json.dumps({"task": job, "outputs": theirs}))
    rows = [
        (b["source_tokens"], len(b["ids"]), a.text == b["text"], a.ids == b["ids"], f"{abs(a.score - b['score']):.0e}")
        for a, b in zip(in_new_process(with_ours, *job), theirs, strict=True)
    ]
    print_table(["Article's tokens", "Summary's tokens", "Same text", "Same ids", "Difference in score"], rows)
    print(f"{sum(row[2] for row in rows)} of {len(rows)} texts are equal")


if __name__ == "__main__":
    main()
