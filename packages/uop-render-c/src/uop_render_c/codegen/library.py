"""The helpers that a piece of C uses, found by their names and defined for the right types.

A kernel's text calls helpers such as `select_f32x8` without defining them. `Library` reads the
names in the text, looks each up, and does the same for the names in what it finds:

    max_f32x8(a, b)    needs    typedef float f32;
                                typedef f32 f32x8 ...;
                                UOP_INLINE f32x8 greater_f32x8(f32x8 a, f32x8 b) { ... }
                                UOP_INLINE f32x8 max_f32x8(f32x8 a, f32x8 b) { ... }

A helper's definition comes from one of four places:

1. A template in the files of `c/`, which `templates.py` fills in. This is the usual case.
2. `c/gcc.h` or `c/instructions.h`, where one instruction does the job and GCC, or any compiler,
   would not find it.
3. Two calls of the helper for half as many lanes, if the vector is wider than the machine's.
4. The IR's own expansion, for a math op in `exact` numerics.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import uop_ir
from uop_ir import Context, Op, UOp, dtypes
from uop_render_c.codegen.body import expression_lines
from uop_render_c.codegen.templates import Name, from_template, names_in, paragraphs

_LIBM_NAMES = "exp2 log2 sqrt sin cos exp log expm1 log1p tanh erf pow fma fabs floor rint"
_LIBM = [name + suffix for name in _LIBM_NAMES.split() for suffix in ("", "f")]

# What we use of each standard header. GCC and clang have it all built in, under these names.
_BUILT_IN = {
    "math.h": {name: f"__builtin_{name}" for name in (*_LIBM, "signbit")}
    | {"NAN": '__builtin_nanf("")', "INFINITY": "__builtin_inff()"},
    "stdbool.h": {"bool": "_Bool", "true": "1", "false": "0"},
    "string.h": {"memcpy": "__builtin_memcpy", "memset": "__builtin_memset"},
}
_COMMENT = re.compile(r"/\*.*?\*/", re.S)
_WORD = re.compile(r"[A-Za-z_]\w*")

# GCC compares a vector wider than the machine's one lane at a time, and at times crashes on it.
_DONE_BY_HALVES = {
    *("less_", "equal_", "differs_", "select_", "greater_", "lesser_", "max_", "min_", "relu_"),
    *("round_", "floor_", "sqrt_", "fma_", "canonical_bits_"),
}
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
    return Library(context).needs(code).with_includes()


class Library:
    """All the helpers, as they are defined under one context."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._expansions: dict[Name, str] = {}  # not kept for long, as the expander may be swapped

    def needs(self, code: str) -> Needs:
        needs = Needs({}, set())
        self._define_names_in(_words_in(code), needs)
        return needs

    def _define_names_in(self, words: tuple[str, ...], needs: Needs) -> None:
        for name in names_in(words):
            if name.text not in needs.words:
                needs.words.add(name.text)
                if definition := self._definition(name):
                    self._define_names_in(_words_in_definition(definition), needs)
                    needs.helpers[name] = definition
        needs.words.update(words)

    def _definition(self, name: Name) -> str:
        """The C that defines `name`, or "" if it is not one of ours."""
        if not name.stem.startswith("exact_"):
            return _fixed_definition(name, self._context.target.vector_bytes)
        if name not in self._expansions:
            self._expansions[name] = _expansion(name, self._context)
        return self._expansions[name]


class Needs(NamedTuple):
    """What must come before some code. `helpers` has each definition after those that it uses.

    `words` are all the identifiers in the code and in its helpers.
    """

    helpers: dict[Name, str]
    words: set[str]

    def with_includes(self) -> str:
        """As standard C."""
        headers = [header for header, names in _BUILT_IN.items() if self.words & names.keys()]
        includes = [f"#include <{header}>" for header in sorted([*headers, "stdint.h"])]
        return "\n".join([*includes, *self._paragraphs()])

    def with_builtins(self) -> list[str]:
        """For GCC or clang. Reading the headers would take as long as compiling a small kernel."""
        defines = [
            f"#define {name} {builtin}"
            for names in _BUILT_IN.values()
            for name, builtin in names.items()
            if name in self.words
        ]
        return [*defines, *self._paragraphs()]

    @property
    def calls_libm(self) -> bool:
        """Whether the code calls a math function that is more than an instruction of most CPUs."""
        exact = ("sqrt", "fma", "fabs", "floor", "rint")
        return any(not word.startswith(exact) for word in self.words.intersection(_LIBM))

    def _paragraphs(self) -> list[str]:
        types = [text for text in self.helpers.values() if text.startswith("typedef")]
        functions = [text for text in self.helpers.values() if not text.startswith("typedef")]
        pragmas = [_VECTORS] if "vector_size" in self.words else []
        macros = [_INLINE] if "UOP_INLINE" in self.words else []
        return [*pragmas, *macros, *types, *functions]


def _words_in(code: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_WORD.findall(_COMMENT.sub("", code))))


_words_in_definition = functools.lru_cache(maxsize=4096)(_words_in)


@functools.lru_cache(maxsize=4096)
def _fixed_definition(name: Name, vector_bytes: int) -> str:
    text = from_template(name)
    if name.stem in _DONE_BY_HALVES and name.lanes > 2 and name.size > vector_bytes:
        text = _by_halves(text, f"{name.stem}{name.element}x{name.lanes // 2}")
    elif instruction := paragraphs("gcc.h", "instructions.h").get(name.text):
        text = f"{instruction}\n#else\n{text}\n#endif"  # it starts with its own `#if`
    return text


def _by_halves(definition: str, narrower: str) -> str:
    """A helper with the same signature as `definition`, which calls `narrower` on each half."""
    signature = re.search(r"UOP_INLINE (?P<result>\w+) \w+\((?P<params>.*?)\)", definition)
    assert signature is not None
    params = [param.split() for param in signature["params"].split(",")]

    def call_on(half: int) -> str:
        args = [f"half_{kind}({name}, {half})" for kind, name in params]
        return f"\n    {narrower}({', '.join(args)})"

    return f"{signature[0]} {{\n  return join_{signature['result']}({call_on(0)},{call_on(1)});\n}}"


def _expansion(name: Name, context: Context) -> str:
    """A math op in `exact` numerics: a function written from the IR's one definition of it."""
    op = Op(name.stem.removeprefix("exact_").removesuffix("_"))
    dtype, kind = getattr(dtypes, name.element), name.text.removeprefix(name.stem)
    params = tuple(UOp.param(k, dtype) for k in range(2 if op is Op.POW else 1))
    lines = expression_lines(uop_ir.expand_math(UOp(op, params), context), params, name.lanes)
    head = f"static {kind} {name.text}({', '.join(f'{kind} x{p.arg}' for p in params)}) {{"
    return "\n".join([head, *lines, "}"])
