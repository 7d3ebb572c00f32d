"""The templates of `c/`, and how one becomes the definition of a helper.

A helper's name says what it does and to what type: `select_f32x8` has the stem `select_`, the
element `f32` and 8 lanes. The files hold one definition to a paragraph, and most are templates:

    UOP_INLINE TxN splat_TxN(T x) { return (TxN){EACH(x)}; }
    UOP_INLINE f32x4 splat_f32x4(f32 x) { return (f32x4){x, x, x, x}; }

    T  U  S     are the element type, and the unsigned and signed integers of its size
    xN  N       are the suffix for the lanes (nothing, for a scalar) and their number
    xH          is the suffix for half as many
    EACH(...)   is its contents once for each lane L, with commas between
    LIBM(f)     is the C library's function f for the element type
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from uop_render_c.abi import fixed_source

_TYPED_NAME = re.compile(r"(?P<stem>\w+_)?(?P<element>[fiu](?:8|16|32|64))(?:x(?P<lanes>\d+))?")
# The name that a paragraph defines follows `#define`, a typedef's type, or a function's result.
_DEFINED = re.compile(r"^(?:#define|typedef \w+|(?:static|UOP_INLINE)[\w ]*) \*?(\w+)[(; ]", re.M)


class Name(NamedTuple):
    """A helper's name, taken apart. A type has no stem; `uop_lowest` and its like are all stem."""

    text: str
    stem: str
    element: str = ""
    lanes: int = 1

    @property
    def size(self) -> int:
        """The bytes in a value of the helper's type."""
        return self.lanes * int(self.element[1:] or 0) // 8


def names_in(words: Iterable[str]) -> list[Name]:
    """Those of `words` that have the form of a helper's name."""
    return [name for name in map(_as_name, words) if name]


@functools.lru_cache(maxsize=4096)
def _as_name(word: str) -> Name | None:
    if found := _TYPED_NAME.fullmatch(word):
        return Name(word, found["stem"] or "", found["element"], int(found["lanes"] or 1))
    return Name(word, word) if word.startswith("uop_") else None


@functools.cache
def paragraphs(*files: str) -> dict[str, str]:
    """The paragraphs of these files of `c/`, each under the name that it defines."""
    texts = [text.strip() for file in files for text in fixed_source(file).split("\n\n")]
    return {found[1]: text for text in texts if (found := _DEFINED.search(text))}


def from_template(name: Name) -> str:
    """The definition of `name` from the most specific template that fits it, or "" if none does."""
    templates = paragraphs("scalar.h", "vector.h", "half.h", "dot.h", "math.h")
    if name.lanes > 1:
        suffixes = [f"{name.element}xN", "TxN"]
    else:  # a template for vectors serves scalars too, unless they have one of their own
        suffixes = [name.element, f"{name.element}xN", "T", "TxN"]
    for suffix in suffixes:
        if template := templates.get(name.stem + suffix):
            return _filled(template, name.element, name.lanes) if name.element else template
    return ""


def _filled(template: str, element: str, lanes: int) -> str:
    def each_lane(found: re.Match[str]) -> str:
        items = [re.sub(r"\bL\b", str(lane), found[1]) for lane in range(lanes)]
        return "{" + ", ".join(items) + "}"

    types = {"T": element, "U": "u" + element[1:], "S": "i" + element[1:]}
    text = re.sub(r"\{EACH\((.*)\)\}", each_lane, template)
    text = re.sub(r"LIBM\((\w+)\)", r"\1f" if element == "f32" else r"\1", text)
    # A type's letter stands alone or follows an underscore, and may have its lanes after it.
    text = re.sub(r"(?<![A-Za-z0-9])[TUS](?=x[NH]\b|\b)", lambda found: types[found[0]], text)
    text = re.sub(r"xH\b", f"x{lanes // 2}", text)
    text = re.sub(r"xN\b", f"x{lanes}" if lanes > 1 else "", text)
    return re.sub(r"\bN\b", str(lanes), text)
