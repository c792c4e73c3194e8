"""Texts are split into segments, protected, translated together, checked, restored and joined again."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import regex

from transformer_jax.data.tokenizers.languages import shortest_code
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.inference.sentence_search import SentenceSearch, TooLong, Translation
from transformer_jax.inference.text import checks, formats
from transformer_jax.inference.text.alignment import Aligner
from transformer_jax.inference.text.documents import Block, Parts, Protected, blocks_in, within
from transformer_jax.inference.text.joining import Writer
from transformer_jax.inference.text.placeholders import UnknownTextFinder, icu_branches, placeholders
from transformer_jax.inference.text.segments import Context, Segment, merged
from transformer_jax.inference.text.stand_ins import NO_STAND_INS, Draft, ModelInput
from transformer_jax.inference.text.step_choice import T5_TRANSLATION, steps_of
from transformer_jax.inference.text.words import without_case, words_of

_REPEATED_TOKENS = 4  # When a loop is searched again, no sequence of so many tokens occurs twice.
_MOST_CUTS = 2  # Of a sentence whose output hits the length cap.
_MOST_UNKNOWN = 0.85  # With a larger share of its letters in unknown words, a text counts as untranslated.
_BEAM_AROUND_UNKNOWN = 4
_SINGULAR = ("one", "=1")


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The text pipeline of one call.

    Attributes:
        finder: Returns the tokenizer's `UnknownTextFinder`, given whether it should be strict.
        switches: The steps that the caller has turned on or off.
        has_max_length: The caller has set `max_length`, so an output that reaches it is not searched again.
    """

    search: SentenceSearch
    aligner: Aligner
    finder: Callable[[bool], UnknownTextFinder]
    switches: Mapping[str, bool]
    format: formats.Format = "text"
    truncate: bool = False
    alignments: bool = False
    has_max_length: bool = False
    _segments: dict[Block, list[Segment]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    def __call__(
        self, texts: list[str], tokenizers: Sequence[Tokenizer | None], lines: Sequence[int]
    ) -> list[list[Translation]]:
        """Each text's `n_best`. A text whose tokenizer is None is already in the target language."""
        documents = list(map(self._read, texts, tokenizers, lines))
        segments = [segment for _, _, of_text in documents for segment in of_text]
        while segments := [fitting for segment in segments for fitting in self._fitted(segment)]:
            segments = self._translate(segments)
        self._align()
        results = []
        for parts, flags, _ in documents:
            ranks = max(
                (len(segment.drafts) for block in blocks_in(parts) for segment in self._segments[block]), default=1
            )
            writers = (Writer(self._segments, rank, self.alignments) for rank in range(max(1, ranks)))
            results.append([writer.translation(parts, flags) for writer in writers])
        return results

    def _read(self, text: str, tokenizer: Tokenizer | None, line: int) -> tuple[Parts, set[str], list[Segment]]:
        if tokenizer is None:
            return [text], set(), []
        start = 0
        if not tokenizer.source_prefix and (direction := self._written_direction(text)):  # Every sentence needs it.
            start = len(text) - len(text[len(direction) :].lstrip())
            tokenizer = tokenizer.with_source_prefix(direction)
        stored = steps_of(self.search.options, tokenizer)
        steps = frozenset(step for step in (*stored, *self.switches) if self.switches.get(step, True))
        context = Context(tokenizer, line, steps)
        if self.format != "text":
            parts = formats.read(text[start:], self.format, True, _target_language(tokenizer, steps))
        elif "split_sentences" in steps:  # Spaces take the direction's place, so that positions stay.
            first, *rest = formats.read(text[start:].rjust(len(text)), "text", "protect" in steps, None)
            parts = [str(first)[start:], *rest]
        else:
            parts = [Block.of(text[start:].strip(), len(text) - len(text[start:].lstrip()))]
        segments = [segment for block in blocks_in(parts) for segment in self._split(block, 0, block.size, context)]
        if "split_sentences" not in (*steps, *self.switches) and len({segment.block for segment in segments}) > 1:
            raise InputError(
                f"line {line}: the model takes a whole text, and this {self.format} has several parts; give it as "
                "plain text (--format document), or set split_sentences=False (--no-split-sentences) to take each part"
            )
        return parts, context.flags, segments

    def _written_direction(self, text: str) -> str | None:
        """A language's tag or T5's task, at the start of a text."""
        tokenizer = self.search.tokenizer
        if tokenizer.languages.targets:
            return tokenizer.written_tag(text)
        match = T5_TRANSLATION.match(text) if tokenizer.is_pretrained or text.startswith("t") else None
        return match and match[0]

    def _split(self, block: Block, start: int, end: int, context: Context, selector: str = "") -> Iterator[Segment]:
        """A span's segments, with their protected spans. A branch of an ICU plural has a `selector`."""
        text, protect = block.text, "protect" in context.steps
        finder = self.finder(protect)
        spans = list(finder(text, start, end))
        unknown = sum(sum(map(str.isalpha, text[span.start : span.end])) for span in spans)
        if unknown > 10 and unknown > _MOST_UNKNOWN * sum(map(str.isalpha, text[start:end])):
            context.flags.add("untranslated")
        if not context.keeps_everything:  # Only a stand-in can show whether the output mentions it.
            spans = [span._replace(is_word=True) for span in spans]
        if protect:
            for span in placeholders(text, start, end):
                spans += [span] * (not finder.is_reserved(text[span.start : span.end]))
                for name, first, last in icu_branches(text, span):
                    yield from self._split(block, first, last, context, name)
        for sign in regex.finditer("#", text, pos=start, endpos=end) if selector else ():
            spans.append(Protected(sign.start(), sign.end(), stand_in="1" * (selector in _SINGULAR)))
        if spans and (terms := self.search.glossary.source_words_in(text[start:end])):  # The model must see terms.
            spans = [
                span for span in spans if not terms.issuperset(without_case(words_of(text[span.start : span.end])))
            ]
        yield from Segment(
            block, start, end, merged([*spans, *within(block.protected, start, end)]), context
        ).sentences()

    def _fitted(self, segment: Segment) -> Iterator[Segment]:
        """The segment, or parts of it that are short enough for the model."""
        context, limit = segment.context, self.aligner.max_source_tokens
        splits = "split_sentences" in context.steps or (self.format != "text" and context.keeps_everything)
        if not (splits and segment.is_long()):
            size = len(context.tokenizer.source_prefix) + 4 * (segment.end - segment.start + len(segment.protected) + 2)
            if size > limit:  # A character is at most four tokens.
                size = len(context.tokenizer.encode(self._model_input(segment).text))
            if size > limit and not splits:
                if not self.truncate:
                    raise TooLong.of(context.line, size, limit)
                context.flags.add("truncated")
            if size <= limit or not splits:
                yield segment
                return
        if (parts := segment.cut(segment.start, segment.end)) is None and not segment.drafts:
            context.flags.add("untranslated")
        if not segment.drafts:
            yield from (fitting for part in parts or () for fitting in self._fitted(part))

    def _model_input(self, segment: Segment) -> ModelInput:
        return ModelInput(segment, self.finder("protect" in segment.context.steps).plain_punctuation)

    def _translate(self, segments: list[Segment]) -> list[Segment]:
        """Searches once for each segment, and returns the segments that need another search."""
        options, groups, again = self.search.options, collections.defaultdict(list), []
        for segment in segments:
            changes: dict[str, Any] = {"no_repeat_ngram": _REPEATED_TOKENS} if segment.forbids_repeats else {}
            if segment.needs_a_beam:
                changes["beam_size"] = _BEAM_AROUND_UNKNOWN
            if (segment.drafts or segment.stand_in_kind) and not (options.samples or options.mbr):
                changes["n_best"] = changes.get("beam_size", options.width)  # Any hypothesis of the beam may pass.
            groups[tuple(changes.items())].append(self._model_input(segment))
        for key, model_inputs in groups.items():
            search = dataclasses.replace(self.search, options=dataclasses.replace(options, **dict(key)))
            texts = [model_input.text for model_input in model_inputs]
            contexts = [model_input.segment.context for model_input in model_inputs]
            results = search(texts, [context.tokenizer for context in contexts], [context.line for context in contexts])
            for model_input, outputs in zip(model_inputs, results, strict=True):
                again += self._check(model_input, outputs, is_retry=bool(key))
        return again

    def _check(self, model_input: ModelInput, outputs: list[Translation], is_retry: bool) -> list[Segment]:
        """Keeps the outputs if they are the best so far, and returns what is to be searched next."""
        segment, options = model_input.segment, self.search.options
        tokenizer = segment.context.tokenizer
        if tokenizer.unknown_id not in (None, tokenizer.eos_id) and not self.search.keep_special_tokens:
            if tokenizer.unknown_id in outputs[0].ids and not (segment.needs_a_beam or bans_unknown(options)):
                segment.needs_a_beam = True
                return [segment]
            outputs = outputs[:1] + [output for output in outputs[1:] if tokenizer.unknown_id not in output.ids]
        drafts = [draft for output in outputs if (draft := model_input.draft(output))]
        if not drafts or not (is_retry or drafts[0].translation is outputs[0]):
            return self._with_other_stand_ins(model_input)
        for draft in drafts:
            draft.flags = frozenset(self._failed_checks(draft))
        best = min(drafts, key=lambda draft: len(draft.flags)) if is_retry else drafts[0]
        if "argument_order" in best.flags:
            return self._with_other_stand_ins(model_input)
        if not segment.drafts or len(best.flags) < len(segment.drafts[0].flags):
            others = [draft for draft in drafts[drafts.index(best) + 1 :] if draft.flags <= best.flags | {"length_cap"}]
            self._keep(segment, [best, *others][: options.n_best])
        return self._retries(best)

    def _retries(self, best: Draft) -> list[Segment]:
        """The segment, changed so that its next search may pass a check that `best` fails; or its parts; or nothing."""
        model_input, segment, options = best.model_input, best.model_input.segment, self.search.options
        failed = best.flags - ({"length_cap"} if self.has_max_length else set())
        if "check_repetition" in segment.context.steps and failed & {"repetition", "length_cap"}:
            may_forbid = not (options.no_repeat_ngram or self.search.glossary.source_words_in(model_input.text))
            if may_forbid and not segment.forbids_repeats:
                segment.forbids_repeats = True
                return [segment]
            if "length_cap" in failed and "split_sentences" in segment.context.steps and segment.cuts < _MOST_CUTS:
                segment.cuts += 1
                return self._replaced(segment, segment.cut(segment.start, segment.end))
        if "untranslated" in failed and model_input.stand_ins and not segment.stand_in_kind:
            return self._with_other_stand_ins(model_input)
        if "numbers" in failed:
            text = segment.unprotected_text()
            lost = checks.with_their_groups(text, checks.lost_numbers(text, best.translation.text))
            segment.protected = merged(
                [*segment.protected, *(Protected(segment.start + a, segment.start + b) for a, b in lost)]
            )
            return [segment]
        return []

    def _failed_checks(self, draft: Draft) -> Iterator[str]:
        model_input, output, context = draft.model_input, draft.translation, draft.model_input.segment.context
        yield from output.flags
        if len(model_input.spans) > 1 and context.keeps_everything and draft.swaps_arguments():
            yield "argument_order"
        if "check_numbers" in context.steps and checks.lost_numbers(
            model_input.segment.unprotected_text(), output.text
        ):
            yield "numbers"
        if "check_language" in context.steps and checks.is_a_copy(model_input.text, output.text):
            yield "untranslated"
        source = functools.partial(context.tokenizer.encode, model_input.text)
        if "check_repetition" in context.steps and checks.is_a_loop(output.ids, source):
            yield "repetition"

    def _with_other_stand_ins(self, model_input: ModelInput) -> list[Segment]:
        """Hiding positional arguments could reorder them, so as a last resort the segment is split between them."""
        segment, arguments = model_input.segment, model_input.positional_arguments()
        segment.stand_in_kind += 1
        if segment.stand_in_kind >= NO_STAND_INS and len(arguments) > 1:
            first, second = arguments[len(arguments) // 2 - 1 : len(arguments) // 2 + 1]
            halves = segment.part(segment.start, first.end) + segment.part(first.end, segment.end)
            return self._replaced(segment, segment.cut(first.end, second.start) or halves)
        return [segment]

    def _keep(self, segment: Segment, drafts: list[Draft]) -> None:
        if segment.context.keeps_everything and drafts[0].is_empty():
            segment.context.flags.add("untranslated")
            return
        if not segment.drafts:
            self._segments[segment.block].append(segment)
        segment.drafts = drafts

    def _replaced(self, segment: Segment, parts: list[Segment] | None) -> list[Segment]:
        if parts is not None:
            segment.drafts = []
        return parts or []

    def _align(self) -> None:
        """Aligns the words of each output that has tags to place, or hidden spans to insert."""
        drafts = [
            draft
            for block, segments in self._segments.items()
            for segment in segments
            for draft in segment.drafts
            if self.alignments or draft.model_input.hidden_spans() or block.tags_inside(segment.start, segment.end)
        ]
        for draft, links in zip(drafts, self.aligner([draft.pair() for draft in drafts]), strict=True):
            draft.links = links


def bans_unknown(options: DecodingOptions) -> bool:
    """Banning the unknown token derails a narrow search, so such a search may write it, and is then repeated wider."""
    return options.samples or options.width >= _BEAM_AROUND_UNKNOWN


def _target_language(tokenizer: Tokenizer, steps: frozenset[str]) -> str | None:
    """The value of HTML's `lang`: "" if the language is unknown, and None if the text may stay in its language."""
    targets = [tokenizer.languages.default("target"), *(target for _, target in tokenizer.prefixed_directions)]
    if target := next(filter(None, targets), None) if "split_sentences" in steps else None:
        return shortest_code(target, tokenizer.languages.targets or [target]).replace("_", "-")
    return "" if "check_language" in steps else None
