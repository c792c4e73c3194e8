"""`score`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from transformer_jax.cli.lines import as_json, entry, line_writer
from transformer_jax.cli.options import LanguageOptions, ModelOptions, ModelPath, Output, Source, with_option_groups
from transformer_jax.data.readers.corpus import read_aligned
from transformer_jax.errors import InputError
from transformer_jax.progress import log, progress_bar


@with_option_groups
def score(
    model: ModelPath,
    loading: ModelOptions,
    languages: LanguageOptions,
    source: Source,
    target: Annotated[Path, Option(help="The translations to score, line by line.")],
    output: Output = None,
    keep: Annotated[float | None, Option(help="Filter: write only this share of the pairs, the likeliest.")] = None,
    min_score: Annotated[
        float | None, Option(help="Filter: write only pairs with at least this mean log-probability for a token.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a source that is too long, which is otherwise refused.")
    ] = False,
) -> None:
    """Write each pair's log-probability, and its tokens', as JSON Lines.

    A filter writes `line`, `source`, `target` and `mean_score` instead, in a form that `data.train` takes.
    """
    from transformer_jax.inference.filtering import best_pairs, mean_scores

    if keep is not None and not 0 < keep <= 1:
        raise InputError(f"--keep is a share, above 0 and up to 1, not {keep:g}")
    if min_score is not None and not min_score < 0:
        raise InputError(f"--min-score is a log-probability, so it must be below 0, not {min_score:g}")
    sources, targets = read_aligned(source, target)
    with line_writer(output, source, target) as write:
        translator = loading.load(model)
        if keep is None and min_score is None:
            scored = translator.score(sources, targets, truncate=truncate, **vars(languages))
            write(as_json({"line": number, **entry(pair)}) for number, pair in enumerate(scored, start=1))
            return
        with progress_bar("Scoring", len(sources)) as update:
            means = mean_scores(translator, sources, targets, update, **vars(languages))
        kept = best_pairs(means, keep, min_score).tolist()
        write(
            as_json({"line": n + 1, "source": sources[n], "target": targets[n], "mean_score": means[n]}) for n in kept
        )
    lowest = f", down to a mean score of {means[kept].min():.2f}" if kept else ""
    log.info("Kept %d of %d pairs%s", len(kept), len(sources), lowest)
