"""Whisper's special tokens, and the prompt with which its decoder is told the language and the task."""

import dataclasses
import re
from typing import Literal, get_args

from transformer_jax.data.arguments import as_text
from transformer_jax.data.tokenizers.languages import Languages, matching_codes, suggest_codes
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError

SpeechTaskName = Literal["transcribe", "translate"]

TASKS: tuple[SpeechTaskName, ...] = get_args(SpeechTaskName)
LANGUAGE_TAG = "<|{}|>"


def with_defaults(languages: Languages, language: str | None, task: SpeechTaskName) -> Languages:
    """Stores what a fine-tuned model does unless it is told otherwise."""
    return dataclasses.replace(languages, source=language, target="en" if task == "translate" else None)


class SpeechTokens:
    """The special ids of a Whisper tokenizer. They all come after the end token, and all text tokens before it.

    Attributes:
        languages: The id of each language, by its code. Empty for an English-only model.
        tasks: The id of each task.
        previous: Starts the text that is taken to precede the audio.
        no_speech: Stands in place of the language if the audio has no speech.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.is_multilingual = tokenizer, bool(tokenizer.languages.tag)
        self.start, self.previous = self._id("startoftranscript"), self._id("startofprev")
        self.no_timestamps = self._id("notimestamps")
        self.no_speech = self.no_timestamps - 1  # Its name differs between the model sizes.
        self.tasks = {task: self._id(task) for task in TASKS}
        self.languages = {code: self._id(code) for code in tokenizer.languages.sources if self.is_multilingual}

    def _id(self, name: str) -> int:
        if (token := self.tokenizer.target.id_of(piece := LANGUAGE_TAG.format(name))) is None:
            raise InputError(f"the tokenizer has no token {piece}, so it is not a Whisper tokenizer")
        return token

    @staticmethod
    def language_codes(tokenizer: Tokenizer) -> dict[int, str]:
        """The code of each language token in a vocabulary, by id."""
        ids = range(tokenizer.eos_id, tokenizer.vocab_size)
        matches = (re.fullmatch(r"<\|([a-z]{2,3})\|>", piece) for piece in tokenizer.pieces(ids))
        return {token: match[1] for token, match in zip(ids, matches, strict=True) if match}

    @property
    def special_pieces(self) -> list[str]:
        return self.tokenizer.pieces(range(self.start, self.no_timestamps + 1))

    def find_language(self, code: str | None) -> str | None:
        """The model's code for a user's, or its default for None. The result is None if it must be detected."""
        languages = self.tokenizer.languages
        if code is None or (code := as_text(code, "language")) == "auto":
            return None if code and self.is_multilingual else languages.default("source")
        if len(matches := matching_codes(code.strip(), languages.sources)) != 1:
            raise InputError(
                f"the model has no language with the code {code!r:.40}; {suggest_codes(code, languages.sources)}"
            )
        return matches[0]

    def find_task(self, task: SpeechTaskName | None) -> SpeechTaskName:
        """`task`, or the model's default for None."""
        if task is None:
            return "translate" if self.tokenizer.languages.target else "transcribe"
        if task not in TASKS:
            raise InputError(f"task must be transcribe or translate, not {task!r:.40}")
        if task == "translate" and not self.is_multilingual:
            raise InputError("an English-only model cannot translate; take a multilingual one")
        return task

    def start_of(self, language: str, task: SpeechTaskName) -> list[int]:
        """The decoder's input before the first token of a transcript."""
        asked = [self.languages[language], self.tasks[task]] if self.is_multilingual else []
        return [self.start, *asked, self.no_timestamps]

    def encode(self, text: str, name: str) -> list[int]:
        """The ids of a transcript or a prompt, with the leading space that Whisper was trained on."""
        [ids] = self.tokenizer.encode_plain([f" {text.strip()}"]) if text.strip() else [[]]
        if special := [token for token in ids if token >= self.tokenizer.eos_id]:
            raise InputError(f"{name} has the special token {self.tokenizer.pieces(special)[0]}; take it out")
        return ids
