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
from transformer_jax.inference.requests import TooLong
from transformer_jax.inference.sentence_search import SentenceSearch
from transformer_jax.inference.text import checks, formats
from transformer_jax.inference.text.alignment import Aligner
from transformer_jax.inference.text.blocks import Block, Kept, Parts, blocks_in, within
from transformer_jax.inference.text.placeholders import Spelling, icu_branches, placeholders
from transformer_jax.inference.text.segments import Context, Segment, merged
from transformer_jax.inference.text.stand_ins import NO_STAND_INS, Draft, Reading
from transformer_jax.inference.text.steps import T5_TRANSLATION, steps_of
from transformer_jax.inference.text.words import without_case, words_of
from transformer_jax.inference.text.writing import Writer
from transformer_jax.inference.translation import Translation

_REPEATED_TOKENS = 4  # When a loop is searched again, no sequence of so many tokens occurs twice.
_MOST_CUTS = 2  # Of a sentence whose output hits the length cap.
_MOST_UNKNOWN = 0.85  # With a larger share of its letters in unknown words, a text counts as untranslated.
_BEAM_AROUND_UNKNOWN = 4
_SINGULAR = ("one", "=1")


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """One call's work.

    Attributes:
        spelling: Gives the tokenizer's `Spelling`, strict or not.
        switches: The steps that the caller has turned on or off.
        has_own_cap: The caller has set `max_length`, so an output that reaches it is not searched again.
    """

    search: SentenceSearch
    aligner: Aligner
    spelling: Callable[[bool], Spelling]
    switches: Mapping[str, bool]
    format: formats.Format = "text"
    truncate: bool = False
    alignments: bool = False
    has_own_cap: bool = False
    _segments: dict[Block, list[Segment]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    def __call__(
        self, texts: list[str], tokenizers: Sequence[Tokenizer | None], lines: Sequence[int]
    ) -> list[list[Translation]]:
        """Each text's `n_best`. One that has no tokenizer is already in the target language."""
        documents = list(map(self._read, texts, tokenizers, lines))
        segments = [segment for _, _, own in documents for segment in own]
        while segments := [fitting for segment in segments for fitting in self._fitted(segment)]:
            segments = self._translate(segments)
        self._align()
        results = []
        for parts, flags, _ in documents:
            ranks = max((len(own.drafts) for block in blocks_in(parts) for own in self._segments[block]), default=1)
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
        """A span's segments, with what each must keep. A plural's branch has a `selector`."""
        text, protect = block.text, "protect" in context.steps
        spelling = self.spelling(protect)
        found = list(spelling(text, start, end))
        unknown = sum(sum(map(str.isalpha, text[span.start : span.end])) for span in found)
        if unknown > 10 and unknown > _MOST_UNKNOWN * sum(map(str.isalpha, text[start:end])):
            context.flags.add("untranslated")
        if not context.keeps_everything:  # Only a stand-in can show whether the output mentions it.
            found = [span._replace(is_spoken=True) for span in found]
        if protect:
            for span in placeholders(text, start, end):
                found += [span] * (not spelling.is_reserved(text[span.start : span.end]))
                for name, first, last in icu_branches(text, span):
                    yield from self._split(block, first, last, context, name)
        for sign in regex.finditer("#", text, pos=start, endpos=end) if selector else ():
            found.append(Kept(sign.start(), sign.end(), stand_in="1" * (selector in _SINGULAR)))
        if found and (terms := self.search.glossary.source_words_in(text[start:end])):  # The model must see those.
            found = [own for own in found if not terms.issuperset(without_case(words_of(text[own.start : own.end])))]
        yield from Segment(block, start, end, merged([*found, *within(block.kept, start, end)]), context).sentences()

    def _fitted(self, segment: Segment) -> Iterator[Segment]:
        """The segment, or parts of it that are short enough for the model."""
        context, limit = segment.context, self.aligner.max_source_tokens
        splits = "split_sentences" in context.steps or (self.format != "text" and context.keeps_everything)
        if not (splits and segment.is_long()):
            size = len(context.tokenizer.source_prefix) + 4 * (segment.end - segment.start + len(segment.kept) + 2)
            if size > limit:  # A character is at most four tokens.
                size = len(context.tokenizer.encode(self._reading(segment).text))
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

    def _reading(self, segment: Segment) -> Reading:
        return Reading(segment, self.spelling("protect" in segment.context.steps).plain_punctuation)

    def _translate(self, segments: list[Segment]) -> list[Segment]:
        """Searches once for each, and returns those that need another search."""
        options, groups, again = self.search.options, collections.defaultdict(list), []
        for segment in segments:
            changes: dict[str, Any] = {"no_repeat_ngram": _REPEATED_TOKENS} if segment.forbids_repeats else {}
            if segment.needs_a_beam:
                changes["beam_size"] = _BEAM_AROUND_UNKNOWN
            if (segment.drafts or segment.stand_in_kind) and not (options.samples or options.mbr):
                changes["n_best"] = changes.get("beam_size", options.width)  # Any hypothesis of the beam may pass.
            groups[tuple(changes.items())].append(self._reading(segment))
        for key, readings in groups.items():
            search = dataclasses.replace(self.search, options=dataclasses.replace(options, **dict(key)))
            contexts = [reading.segment.context for reading in readings]
            asked = [own.text for own in readings], [own.tokenizer for own in contexts], [own.line for own in contexts]
            for reading, outputs in zip(readings, search(*asked), strict=True):
                again += self._check(reading, outputs, takes_any=bool(key))
        return again

    def _check(self, reading: Reading, outputs: list[Translation], takes_any: bool) -> list[Segment]:
        """Keeps the outputs if they are the best so far, and returns what is to be searched next."""
        segment, options = reading.segment, self.search.options
        tokenizer = segment.context.tokenizer
        if tokenizer.unknown_id not in (None, tokenizer.eos_id) and not self.search.keep_special_tokens:
            if tokenizer.unknown_id in outputs[0].ids and not (segment.needs_a_beam or bans_unknown(options)):
                segment.needs_a_beam = True
                return [segment]
            outputs = outputs[:1] + [output for output in outputs[1:] if tokenizer.unknown_id not in output.ids]
        drafts = [draft for output in outputs if (draft := reading.draft(output))]
        if not drafts or not (takes_any or drafts[0].translation is outputs[0]):
            return self._with_other_stand_ins(reading)
        for draft in drafts:
            draft.flags = frozenset(self._faults(draft))
        best = min(drafts, key=lambda draft: len(draft.flags)) if takes_any else drafts[0]
        if "argument_order" in best.flags:
            return self._with_other_stand_ins(reading)
        if not segment.drafts or len(best.flags) < len(segment.drafts[0].flags):
            others = [own for own in drafts[drafts.index(best) + 1 :] if not own.flags - best.flags - {"length_cap"}]
            self._keep(segment, [best, *others][: options.n_best])
        faults = best.flags - ({"length_cap"} if self.has_own_cap else set())
        if "check_repetition" in segment.context.steps and faults & {"repetition", "length_cap"}:
            may_forbid = not (options.no_repeat_ngram or self.search.glossary.source_words_in(reading.text))
            if may_forbid and not segment.forbids_repeats:
                segment.forbids_repeats = True
                return [segment]
            if "length_cap" in faults and "split_sentences" in segment.context.steps and segment.cuts < _MOST_CUTS:
                segment.cuts += 1
                return self._replaced(segment, segment.cut(segment.start, segment.end))
        if "untranslated" in faults and reading.stand_ins and not segment.stand_in_kind:
            return self._with_other_stand_ins(reading)
        if "numbers" in faults:
            text = segment.free_text()
            lost = checks.with_their_groups(text, checks.lost_numbers(text, best.translation.text))
            segment.kept = merged([*segment.kept, *(Kept(segment.start + a, segment.start + b) for a, b in lost)])
            return [segment]
        return []

    def _faults(self, draft: Draft) -> Iterator[str]:
        reading, output, context = draft.reading, draft.translation, draft.reading.segment.context
        yield from output.flags
        if len(reading.runs) > 1 and context.keeps_everything and draft.swaps_arguments():
            yield "argument_order"
        if "check_numbers" in context.steps and checks.lost_numbers(reading.segment.free_text(), output.text):
            yield "numbers"
        if "check_language" in context.steps and checks.is_a_copy(reading.text, output.text):
            yield "untranslated"
        source = functools.partial(context.tokenizer.encode, reading.text)
        if "check_repetition" in context.steps and checks.is_a_loop(output.ids, source):
            yield "repetition"

    def _with_other_stand_ins(self, reading: Reading) -> list[Segment]:
        """Where the order of arguments is at stake, parts with one each take the place of the last resort."""
        segment, arguments = reading.segment, reading.with_positional_arguments()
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
        """Links the words of each output that has tags to place, or spans to put back."""
        drafts = [
            draft
            for block, segments in self._segments.items()
            for segment in segments
            for draft in segment.drafts
            if self.alignments or draft.reading.left_out() or block.tags_inside(segment.start, segment.end)
        ]
        for draft, links in zip(drafts, self.aligner([draft.pair() for draft in drafts]), strict=True):
            draft.links = links


def bans_unknown(options: DecodingOptions) -> bool:
    """The unknown token decodes to nothing. But a narrow search that is denied it goes astray, so that is repeated."""
    return options.samples or options.width >= _BEAM_AROUND_UNKNOWN


def _target_language(tokenizer: Tokenizer, steps: frozenset[str]) -> str | None:
    """As HTML writes it, where an empty one is unknown. None if the text may stay in its language."""
    targets = [tokenizer.languages.default("target"), *(target for _, target in tokenizer.prefixed_directions)]
    if target := next(filter(None, targets), None) if "split_sentences" in steps else None:
        return shortest_code(target, tokenizer.languages.targets or [target]).replace("_", "-")
    return "" if "check_language" in steps else None
