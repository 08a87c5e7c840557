"""Translators' files: TMX and XLIFF. Inline tags stay in a segment's text, as XML."""

import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from hf_calib.errors import InputError, needs_extra
from hf_calib.io.opening import require_file

XLIFF_SUFFIXES = (".xlf", ".xliff", ".sdlxliff", ".mqxliff")
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


def _document(path: Path, kind: str) -> Any:
    """The toolkit's parser neither fetches nor expands entities."""
    require_file(path)
    with needs_extra("xliff", f"Reading {path}"):
        from translate.misc.xml_helpers import parse_xml
    try:
        root = parse_xml(path.read_bytes())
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
    """`element` is a `trans-unit` in XLIFF 1, and a `segment` in XLIFF 2."""

    element: Any
    id: str
    source: str
    target: str
    languages: tuple[str, str]


class Xliff:
    def __init__(self, path: Path) -> None:
        self._root = _document(path, "xliff")
        self.segments = list(self._segments())

    def _segments(self) -> Iterator[Segment]:
        for element in self._root.iter("{*}trans-unit", "{*}segment"):
            # What an element does not say, it inherits.
            settings: dict[str, str] = {}
            for each in (element, *element.iterancestors()):
                settings = dict(each.attrib) | settings
            if settings.get("translate") != "no" and element.find("{*}source") is not None:
                source, target = (_content(element.find(f"{{*}}{side}")) for side in ("source", "target"))
                languages = (
                    settings.get("source-language") or settings.get("srcLang", ""),
                    settings.get("target-language") or settings.get("trgLang", ""),
                )
                yield Segment(element, settings.get("id", ""), source, target, languages)

    def filled(self, translations: Iterable[tuple[str | None, bool]]) -> bytes:
        """With each segment's translation, and whether that needs no review. A target that is there stays."""
        from lxml import etree

        for segment, (text, is_accepted) in zip(self.segments, translations, strict=True):
            if not text or segment.target.strip():
                continue
            element = segment.element
            target = _target_like(element.find("{*}source"), text)
            if (blank := element.find("{*}target")) is not None:
                element.remove(blank)
            [*element.findall("{*}source"), *element.findall("{*}seg-source")][-1].addnext(target)
            if element.tag.endswith("segment"):
                element.set("state", "translated" if is_accepted else "initial")
            else:
                target.set("state", "translated" if is_accepted else "needs-review-translation")
        return etree.tostring(self._root.getroottree(), encoding="utf-8", xml_declaration=True)


def _target_like(source: Any, text: str) -> Any:
    """Only tags that the source has become elements. Any other markup stays text."""
    from translate.misc.xml_helpers import parse_xml

    target = source.makeelement(source.tag.removesuffix("source") + "target")
    target.tail, target.text = source.tail, re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", text)
    if len(source):
        try:
            parsed = parse_xml(f'<target xmlns="{source.nsmap.get(None, "")}">{target.text}</target>')
        except SyntaxError:
            return target
        if {each.tag for each in parsed.iterdescendants()} <= {each.tag for each in source.iterdescendants()}:
            target.text = parsed.text
            target.extend(map(copy.deepcopy, parsed))
    return target
