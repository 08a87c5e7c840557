"""Translators' files: TMX, XLIFF and gettext's PO. Inline tags stay in a segment's text, as XML."""

import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from hf_calib.errors import InputError, needs_extra
from hf_calib.io.opening import read_bytes, suffix_of

XLIFF_SUFFIXES = (".xlf", ".xliff", ".sdlxliff", ".mqxliff")
PO_SUFFIXES = (".po", ".pot")
FILLED_SUFFIXES = (*XLIFF_SUFFIXES, *PO_SUFFIXES)
_UNTRANSLATED = ("new", "needs-translation")
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


def _document(path: Path, kind: str) -> Any:
    """The toolkit's parser neither fetches nor expands entities."""
    with needs_extra("xliff", f"Reading {path}"):
        from translate.misc.xml_helpers import parse_xml
    try:
        root = parse_xml(read_bytes(path))
    except SyntaxError as error:
        raise InputError(f"{path} is not valid XML: {error}. Export it again.") from None
    if root.tag.rpartition("}")[2] != kind:
        raise InputError(f"{path} is no {kind.upper()} file: it starts with <{root.tag}>.")
    return root


def _content(element: Any) -> str:
    from lxml import etree

    if element is None or not len(element):
        return "" if element is None else element.text or ""
    parts = (etree.tostring(child, encoding="unicode") for child in element)
    return escape(element.text or "") + re.sub(r' xmlns(:\w+)?="[^"]*"', "", "".join(parts))


def read_tmx(path: Path) -> list[dict[str, str]]:
    """For each unit, its text by language."""
    return [
        {
            version.get(_LANGUAGE) or version.get("lang", ""): _content(version.find("{*}seg"))
            for version in unit.iter("{*}tuv")
        }
        for unit in _document(path, "tmx").iter("{*}tu")
    ]


class Segment(NamedTuple):
    """`target` is empty where the file has no translation. With `needs_review`, it has one that nobody has checked.

    `place` is what its file needs to fill it.
    """

    id: str
    source: str
    target: str
    languages: tuple[str, str]
    needs_review: bool
    place: Any

    @property
    def checked_target(self) -> str:
        return "" if self.needs_review else self.target


Translations = Iterable[tuple[str | None, bool]]  # For each segment: its translation, and whether that is accepted.


class Xliff:
    """A segment is a `trans-unit` or a `mrk` of its `seg-source` in version 1, and a `segment` in version 2."""

    def __init__(self, path: Path) -> None:
        self._root = _document(path, "xliff")
        self.segments = [each for unit in self._root.iter("{*}trans-unit", "{*}segment") for each in _segments_of(unit)]

    def filled(self, translations: Translations, language: str) -> bytes:
        """A target that is there stays. `language` is named as the targets' if the file names none."""
        from lxml import etree

        reviewed = set()
        for segment, (text, is_accepted) in zip(self.segments, translations, strict=True):
            if not text or segment.target.strip():
                continue
            unit, source = segment.place
            target = _fill(unit, source, text)
            if not is_accepted or segment.needs_review:
                reviewed.add(unit)
            if unit.tag.endswith("segment"):
                unit.set("state", "initial" if unit in reviewed else "translated")
                owner, name = self._root, "trgLang"
            else:
                target.set("state", "needs-review-translation" if unit in reviewed else "translated")
                owner, name = next(unit.iterancestors("{*}file"), self._root), "target-language"
            if language and not segment.languages[1]:
                owner.set(name, language)
        return etree.tostring(self._root.getroottree(), encoding="utf-8", xml_declaration=True)


def _segments_of(unit: Any) -> Iterator[Segment]:
    settings: dict[str, str] = {}
    for each in (unit, *unit.iterancestors()):  # What an element does not say, it inherits.
        settings = dict(each.attrib) | settings
    if settings.get("translate") == "no" or unit.find("{*}source") is None:
        return
    languages = (
        settings.get("source-language") or settings.get("srcLang", ""),
        settings.get("target-language") or settings.get("trgLang", ""),
    )
    target = unit.find("{*}target")
    state = settings.get("state", "") if target is None else target.get("state", settings.get("state", ""))
    for source in unit.findall("{*}seg-source//{*}mrk[@mtype='seg']") or [unit.find("{*}source")]:
        text, written = _content(source), _content(_counterpart(target, source))
        # Tools put a copy of the source where a translation is still to come.
        is_open = state in (*_UNTRANSLATED, "initial") and written.strip() in ("", text.strip())
        needs_review = not is_open and (state.startswith("needs-") or state in ("new", "initial"))
        name = "/".join(filter(None, [settings.get("id", ""), source.get("mid")]))
        yield Segment(name, text, "" if is_open else written, languages, needs_review, (unit, source))


def _counterpart(target: Any, source: Any) -> Any:
    """The target itself, or its `mrk` for that of the source. A target that has no such marks is for all of them."""
    if target is None or source.get("mid") is None:
        return target
    marks = target.findall(".//{*}mrk[@mtype='seg']")
    return next((mark for mark in marks if mark.get("mid") == source.get("mid")), None if marks else target)


def _fill(unit: Any, source: Any, text: str) -> Any:
    """Returns the unit's target."""
    target, segmented = unit.find("{*}target"), unit.find("{*}seg-source")
    if source.get("mid") is None or target is None or not target.findall(".//{*}mrk[@mtype='seg']"):
        blank, target = target, copy.deepcopy(source if source.get("mid") is None else segmented)
        target.tag = unit.find("{*}source").tag.removesuffix("source") + "target"
        target.attrib.clear()
        for mark in target.findall(".//{*}mrk[@mtype='seg']"):
            _write(mark, mark, "")
        if blank is not None:
            unit.remove(blank)
        (unit.find("{*}source") if segmented is None else segmented).addnext(target)
    if (place := _counterpart(target, source)) is None:
        target.append(place := copy.deepcopy(source))
    _write(place, source, text)
    return target


def _write(place: Any, source: Any, text: str) -> None:
    """Only tags that the source has become elements. Any other markup stays text."""
    from translate.misc.xml_helpers import parse_xml

    tags = {each.tag for each in source.iterdescendants()}
    place[:], place.text = [], re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", text)
    if tags:
        try:
            parsed = parse_xml(f'<target xmlns="{source.nsmap.get(None, "")}">{place.text}</target>')
        except SyntaxError:
            return
        if {each.tag for each in parsed.iterdescendants()} <= tags:
            place.text, place[:] = parsed.text, [*map(copy.deepcopy, parsed)]


class Catalog:
    """A PO file. A message with a plural is two segments, and the second serves every form but the first."""

    def __init__(self, path: Path) -> None:
        with needs_extra("xliff", f"Reading {path}"):
            from translate.storage.pypo import pofile
        try:  # The toolkit goes by the first line's end, and would drop the messages that have another.
            self._file = pofile(read_bytes(path).replace(b"\r\n", b"\n"))
        except ValueError as error:
            raise InputError(f"{path} is not a valid PO file: {error}. Export it again.") from None
        languages = ("", self._file.parseheader().get("Language", ""))
        self.segments = []
        for unit in filter(lambda unit: unit.istranslatable(), self._file.units):
            sources, targets = ([*map(str, getattr(side, "strings", [side]))] for side in (unit.source, unit.target))
            for form, source in enumerate(sources):
                target = targets[form] if form < len(targets) else ""
                self.segments.append(
                    Segment(unit.getcontext(), source, target, languages, unit.isfuzzy(), (unit, form))
                )

    def filled(self, translations: Translations, language: str) -> bytes:
        """What is not accepted is marked fuzzy. So is a plural in a language that has other than two forms."""
        forms = str(self._file.getheaderplural()[0])
        count = int(forms) if forms.isdecimal() else 2
        for segment, (text, is_accepted) in zip(self.segments, translations, strict=True):
            unit, form = segment.place
            if not text or segment.target.strip() or form >= count:
                continue
            if unit.hasplural():
                targets = [*map(str, unit.target.strings), *[""] * count][:count]
                unit.target = [own or (text if min(place, 1) == form else "") for place, own in enumerate(targets)]
            else:
                unit.target = text
            if not is_accepted or (unit.hasplural() and count != 2):
                unit.markfuzzy()
        if language and self.segments and not self.segments[0].languages[1]:
            self._file.updateheader(add=True, Language=language)
        return bytes(self._file)


def open_bilingual(path: Path) -> Xliff | Catalog:
    return Catalog(path) if suffix_of(path) in PO_SUFFIXES else Xliff(path)
