"""The demo's synthetic task: a toy grammar of English and German, with case endings and word order to learn."""

import random

_NOUNS = [
    ("dog", "Hund", 0), ("man", "Mann", 0), ("bird", "Vogel", 0), ("teacher", "Lehrer", 0),
    ("cat", "Katze", 1), ("woman", "Frau", 1), ("goat", "Ziege", 1), ("mouse", "Maus", 1),
    ("child", "Kind", 2), ("horse", "Pferd", 2), ("sheep", "Schaf", 2), ("girl", "Mädchen", 2),
]  # fmt: skip
_ADJECTIVES = [
    ("small", "klein"), ("big", "groß"), ("young", "jung"), ("tired", "müd"), ("quick", "schnell"),
    ("happy", "glücklich"),
]  # fmt: skip
_VERBS = [
    ("sees", "sieht", "seen", "gesehen"), ("hears", "hört", "heard", "gehört"),
    ("finds", "findet", "found", "gefunden"), ("calls", "ruft", "called", "gerufen"),
    ("paints", "malt", "painted", "gemalt"), ("seeks", "sucht", "sought", "gesucht"),
]  # fmt: skip
_TIMES = [("today", "heute"), ("often", "oft"), ("again", "wieder")]
# For each English article and case: the German article and the adjective's ending, by gender.
_FORMS = {
    ("the", "subject"): [("der", "e"), ("die", "e"), ("das", "e")],
    ("the", "object"): [("den", "en"), ("die", "e"), ("das", "e")],
    ("a", "subject"): [("ein", "er"), ("eine", "e"), ("ein", "es")],
    ("a", "object"): [("einen", "en"), ("eine", "e"), ("ein", "es")],
}


def synthetic_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Returns `count` distinct pairs, so that no sentence can end up in both a training and a validation split."""
    generator = random.Random(seed)
    pairs: dict[tuple[str, str], None] = {}
    while len(pairs) < count:
        pairs[_sentence(generator)] = None
    return list(pairs)


def _sentence(generator: random.Random) -> tuple[str, str]:
    (subject, subjekt), (thing, objekt) = _phrase(generator, "subject"), _phrase(generator, "object")
    verb, finite, participle, partizip = generator.choice(_VERBS)
    time, zeit = generator.choice(_TIMES) if generator.random() < 0.4 else ("", "")
    if generator.random() < 0.5:
        sides = [subject, verb, thing, time], [subjekt, finite, zeit, objekt]
    else:
        sides = [subject, "has", participle, thing, time], [subjekt, "hat", zeit, objekt, partizip]
    english, german = (" ".join(filter(None, words)) for words in sides)
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


def _phrase(generator: random.Random, case: str) -> tuple[str, str]:
    article, (noun, nomen, gender) = generator.choice(["the", "a"]), generator.choice(_NOUNS)
    artikel, ending = _FORMS[article, case][gender]
    if generator.random() < 0.4:
        return f"{article} {noun}", f"{artikel} {nomen}"
    adjective, stem = generator.choice(_ADJECTIVES)
    return f"{article} {adjective} {noun}", f"{artikel} {stem}{ending} {nomen}"
