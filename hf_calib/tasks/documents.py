"""Cut a text into the sentences that a translator reads, and put its layout, placeholders and tags back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from hf_calib.metrics.texts import UNSPACED

# In TMX and XLIFF, these elements hold the original file's own codes, which are no text.
_TAG = r"<(?P<code>ph|bpt|ept|it)\b[^<>]*(?<!/)>[^<>]*</(?P=code)>|</?[A-Za-z][^<>]*>"
_IN_ORDER = r"%[-+0#]?\d*(?:\.\d+)?l{0,2}[sdifu@](?!\w)|\{\}"  # These are filled by their place.
_NAMED = r"\{\{?[\w.:$ ,!]*\}\}?|%(?:\d+\$|\(\w+\))[\d.]*[sdif@]|%\d|[$%]\{\w+\}|&(?:\w+|#\d+);"
MARKUP = regex.compile(rf"(?P<tag>{_TAG})|(?P<in_order>{_IN_ORDER})|{_NAMED}")
_RUN_OF_MARKUP = regex.compile(rf"(?:{MARKUP.pattern})+")
# What models copy unchanged, best first: t5-small kept each in 39 of 40 sentences.
_STAND_INS = ("X{}", "[{}]", "471{}")
_ENDS_UNSPACED = ("。", "！", "？")


def markup_in(text: str) -> list[str]:
    return [found[0] for found in MARKUP.finditer(text)]


def lost_markup(source: str, output: str) -> str:
    """A placeholder or tag that is missing, added, or out of its order. Empty if there is none."""
    ours, theirs = Counter(markup_in(source)), Counter(markup_in(output))
    if not ours or ours != theirs:
        return next(iter((ours - theirs) + (theirs - ours) if ours else ()), "")
    for order in (_filled_by_place, _unpaired_tags):
        if (wanted := order(source)) != (found := order(output)):
            return (wanted or found)[0]
    return ""


def _filled_by_place(text: str) -> list[str]:
    return [found[0] for found in MARKUP.finditer(text) if found["in_order"]]


def _unpaired_tags(text: str) -> list[str]:
    """What is left when each element that is opened and then closed is taken out."""
    left: list[str] = []
    for tag in (found[0] for found in MARKUP.finditer(text) if found["tag"] and not found["code"]):
        if left and tag.startswith("</") and regex.match(rf"<{regex.escape(tag[2:-1].strip())}[\s>]", left[-1]):
            left.pop()
        elif not tag.endswith("/>"):
            left.append(tag)
    return left


class Document(NamedTuple):
    """The `gaps` stand around the sentences: spaces, line breaks, outer tags, and whatever has no letters."""

    sentences: list[str]
    gaps: list[str]

    @classmethod
    def of(cls, text: str, language: str) -> "Document":
        """A text without any letters is one sentence."""
        edges = [edge for span in _sentence_spans(text, language) for edge in span] or [0, len(text)]
        pieces = [text[start:end] for start, end in pairwise([0, *edges, len(text)])]
        return cls(pieces[1::2], pieces[::2])

    def with_translations(self, translations: Sequence[str]) -> str:
        """Of the spaces between sentences, those are added or dropped that only one of the scripts writes."""
        pieces = [self.gaps[0], translations[0]]
        for gap, following in zip(self.gaps[1:-1], translations[1:], strict=True):
            if gap in ("", " "):
                gap = "" if pieces[-1].endswith(_ENDS_UNSPACED) and UNSPACED.match(following) else " "
            pieces += [gap, following]
        return "".join([*pieces, self.gaps[-1]])


def _sentence_spans(text: str, language: str) -> Iterator[tuple[int, int]]:
    from sentencex import segment

    # With the same places, but nothing in a tag or a placeholder that could pass for a letter or a full stop.
    plain = MARKUP.sub(lambda found: (" " if found["tag"] else "0") * len(found[0]), text)
    for line in regex.finditer(r"[^\n\r\u2028\u2029]+", plain):
        end = line.start()
        for sentence in map(str.strip, segment(language or "en", line[0])):
            if any(map(str.isalpha, sentence)):
                start = plain.index(sentence, end)
                yield start, (end := start + len(sentence))


class Masked(NamedTuple):
    """A sentence with a stand-in for each run of markup, which `originals` has by the pattern that finds it again."""

    text: str
    originals: dict[str, str]

    def restored(self, output: str) -> str:
        """A stand-in that is not there stays lost."""
        if not self.originals:
            return output
        originals = [*self.originals.values()]
        return regex.sub(
            "|".join(f"({each})" for each in self.originals),
            lambda found: originals[(found.lastindex or 1) - 1],
            output,
        )


def maskings(sentence: str) -> list[Masked]:
    """The ways to show a sentence's markup to a model. Stand-ins are set apart by spaces, which go again."""
    ways = []
    for style in _STAND_INS:
        originals: dict[str, str] = {}

        def stand_in(found: regex.Match, style: str = style, originals: dict[str, str] = originals) -> str:
            name, before, after = style.format(len(originals) + 1), sentence[: found.start()], sentence[found.end() :]
            left, right = (" " if side.isalnum() else "" for side in (before[-1:], after[:1]))
            originals[rf"{left and ' ?'}(?<!\d){regex.escape(name)}(?!\d){right and ' ?'}"] = found[0]
            return left + name + right

        text = _RUN_OF_MARKUP.sub(stand_in, sentence)
        if originals and not any(regex.search(pattern, sentence) for pattern in originals):
            ways.append(Masked(text, originals))
    return ways


def respelled(tokens: Sequence[str], text: str) -> list[str]:
    """As many tokens, which spell `text`: that was made of them by putting markup and layout back."""
    blocks = SequenceMatcher(None, "".join(tokens), text, autojunk=False).get_matching_blocks()
    old, new = np.array([(0, 0), *((a + at, b + at) for a, b, size in blocks for at in (0, size))]).T
    ends = np.interp(np.cumsum([*map(len, tokens[:-1])]), old, new).round().astype(int).tolist()
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
