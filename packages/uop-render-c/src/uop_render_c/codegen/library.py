"""The helpers that a piece of C uses, found by their names and defined for the right types.

The files in `c/` hold one definition to a paragraph. Most are templates: `select_TxN` gives
`select_f32x8`, and `select_f32` too unless there is a `select_T`. Inside a template,

    T  U  S     are the element type, and the unsigned and signed integers of its size
    xN  N       are the suffix for the lanes (nothing, for a scalar) and their number
    xH          is the suffix for half as many
    EACH(...)   is its contents once for each lane L, with commas between
    LIBM(f)     is the C library's function f for the element type

A paragraph of `gcc.h` starts with a condition, under which it replaces the general definition.
"""

from __future__ import annotations

import functools
import re

import uop_ir
from uop_ir import Context, Op, UOp, dtypes
from uop_render_c.abi import fixed_source
from uop_render_c.codegen.body import expression_lines

_NAME = re.compile(r"\b(\w+_)?([fiu](?:8|16|32|64))(?:x(\d+))?\b|\buop_[a-z_]+")
_DEFINES = re.compile(r"^(?:#define|typedef \w+|(?:static|UOP_INLINE)[\w ]*) \*?(\w+)[(; ]", re.M)
_LIBM = "exp2 log2 sqrt sin cos exp log expm1 log1p tanh erf pow fma fabs floor rint"
_HEADERS = {
    "math.h": re.compile(rf"\b(?:(?:{_LIBM.replace(' ', '|')})f?\(|NAN|INFINITY|signbit)"),
    "stdbool.h": re.compile(r"\b(?:bool|true|false)\b"),
    "stdint.h": re.compile(""),
    "string.h": re.compile(r"\bmem(?:cpy|set)\("),
}
# GCC compares a vector wider than the machine's one lane at a time, and at times crashes on it.
_HALVED = (
    "less equal differs select greater lesser max min relu round floor sqrt fma canonical_bits"
)
_INLINE = """\
#ifdef __GNUC__
#define UOP_INLINE static inline __attribute__((always_inline, unused))
#else
#define UOP_INLINE static inline
#endif"""
_VECTORS = """\
#pragma GCC diagnostic ignored "-Wunused-function" /* some helpers serve only some compilers */
#pragma GCC diagnostic ignored "-Wpsabi" /* no vector is passed out of this file */"""


def prelude(code: str, context: Context) -> str:
    """The includes, types and helpers that must come before `code`, and no others."""
    defined: dict[str, str] = {}
    seen: set[str] = set()
    pending = [("", "", iter(_names(code)))]
    while pending:
        for name in pending[-1][2]:
            if name not in seen:
                seen.add(name)
                text = (
                    _expansion(name, context)
                    if name.startswith("exact_")
                    else _definition(name, context.target.vector_bytes)
                )
                pending.append((name, text, iter(_names(text))))
                break
        else:
            name, text, _ = pending.pop()
            if text:
                defined[name] = text
    types = [text for text in defined.values() if text.startswith("typedef")]
    helpers = "\n".join(text for text in defined.values() if not text.startswith("typedef"))
    used = helpers + code
    lines = [f"#include <{name}>" for name, needs in _HEADERS.items() if needs.search(used)]
    lines += [_VECTORS] * any("vector_size" in text for text in types)
    lines += [_INLINE] * ("UOP_INLINE" in helpers)
    return "\n".join([*lines, *types, helpers]).rstrip()


def _names(code: str) -> list[str]:
    words = dict.fromkeys(re.findall(r"\w+", code))
    return [word for word in words if _NAME.fullmatch(word)]


@functools.cache
def _paragraphs(*files: str) -> dict[str, str]:
    texts = (text.strip() for name in files for text in fixed_source(name).split("\n\n"))
    return {found[1]: text for text in texts if (found := _DEFINES.search(text))}


@functools.lru_cache(maxsize=4096)
def _definition(name: str, vector_bytes: int) -> str:
    """The C that defines `name`, or nothing if it is not one of ours."""
    general = _paragraphs("scalar.h", "vector.h", "half.h", "math.h")
    stem, element, lanes = _parse(name)
    forms = ["{}xN", "TxN"] if lanes > 1 else ["{}", "{}xN", "T", "TxN"]
    found = [general.get(stem + form.format(element)) for form in forms]
    text = next(filter(None, found), "")
    if element:
        text = _instantiate(text, element, lanes)
    if stem[:-1] in _HALVED.split() and lanes > 2 and lanes * int(element[1:]) > 8 * vector_bytes:
        return _by_halves(text, f"{stem}{element}x{lanes // 2}")
    if special := _paragraphs("gcc.h").get(name):
        return f"{special}\n#else\n{text}\n#endif"
    return text


def _by_halves(definition: str, narrower: str) -> str:
    """A helper with the same signature as `definition`, which calls `narrower` on each half."""
    head = re.search(r"UOP_INLINE (\w+) \w+\((.*?)\)", definition)
    assert head is not None
    params = [param.split() for param in head[2].split(",")]
    halves = (", ".join(f"half_{kind}({name}, {k})" for kind, name in params) for k in (0, 1))
    calls = ",".join(f"\n    {narrower}({args})" for args in halves)
    return f"{head[0]} {{\n  return join_{head[1]}({calls});\n}}"


def _parse(name: str) -> tuple[str, str, int]:
    found = _NAME.fullmatch(name)
    assert found is not None
    return (found[1] or "", found[2], int(found[3] or 1)) if found[2] else (name, "", 1)


def _instantiate(text: str, element: str, lanes: int) -> str:
    def each(found: re.Match[str]) -> str:
        return "{" + ", ".join(re.sub(r"\bL\b", str(k), found[1]) for k in range(lanes)) + "}"

    types = {"T": element, "U": "u" + element[1:], "S": "i" + element[1:]}
    text = re.sub(r"\{EACH\((.*)\)\}", each, text)
    text = re.sub(r"LIBM\((\w+)\)", r"\1f" if element == "f32" else r"\1", text)
    text = re.sub(r"(?<![A-Za-z0-9])[TUS](?=x[NH]\b|\b)", lambda found: types[found[0]], text)
    text = re.sub(r"xH\b", f"x{lanes // 2}", text)
    return re.sub(r"\bN\b", str(lanes), re.sub(r"xN\b", f"x{lanes}" * (lanes > 1), text))


def _expansion(name: str, context: Context) -> str:
    """A math op in `exact` numerics: a function written from the IR's one definition of it."""
    stem, element, lanes = _parse(name)
    op = Op(stem.removeprefix("exact_").rstrip("_"))
    params = tuple(UOp.param(k, getattr(dtypes, element)) for k in range(1 + (op is Op.POW)))
    lines = expression_lines(uop_ir.expand_math(UOp(op, params), context), params, lanes)
    kind = name.removeprefix(stem)
    head = f"static {kind} {name}({', '.join(f'{kind} x{p.arg}' for p in params)}) {{"
    return "\n".join([head, *lines, "}"])
