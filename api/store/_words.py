"""Ranking by the words of a query (BM25), also in scripts that put no spaces between words."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from operator import add
from typing import Final, TypeVar

_T = TypeVar("_T")

# Thai, Lao, Myanmar, Khmer, kana, Han, and Hangul, whose particles are joined to the word.
_UNSPACED: Final = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U000323af"
)
_INDIC: Final = "\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out their vowel signs
_RUN: Final = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]+|[{_INDIC}]+)+)")
_ASCII_WORD: Final = re.compile("[a-z0-9]+")
_ACCENTS: Final = re.compile("[\u0300-\u036f]")

_SATURATION: Final = 1.2  # BM25's k1
_LENGTH_WEIGHT: Final = 0.75  # and its b


def _terms(text: str, *, every_character: bool) -> list[str]:
    """Words without case or accents; for unspaced text, each pair of neighbouring characters."""
    if text.isascii():  # the same terms, found several times faster
        return _ASCII_WORD.findall(text.lower())
    folded = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text))).casefold()
    terms = []
    for run, word in _RUN.findall(folded):
        if word:
            terms.append(word)
        else:
            terms += map(add, run, run[1:])
            if every_character or len(run) == 1:
                terms += run
    return terms


def score_words(query: str, documents: Iterable[tuple[_T, str]]) -> list[tuple[float, _T]]:
    """The documents that share a term with the query, each with its score."""
    wanted = frozenset(_terms(query, every_character=False))
    matches = []
    count = total_length = 0
    for document, text in documents:
        terms = _terms(text, every_character=True)
        count += 1
        total_length += len(terms)
        hits: dict[str, int] = {}
        for term in filter(wanted.__contains__, terms):
            hits[term] = hits.get(term, 0) + 1
        if hits:
            matches.append((document, hits, len(terms)))
    holders = Counter(term for _, hits, _ in matches for term in hits)
    rarity = {term: math.log(1 + (count - n + 0.5) / (n + 0.5)) for term, n in holders.items()}
    scored = []
    for document, hits, length in matches:
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length * count / total_length)
        score = math.fsum(rarity[term] * n * (_SATURATION + 1) / (n + damping) for term, n in hits.items())
        scored.append((score, document))
    return scored
