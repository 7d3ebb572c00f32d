"""One line as a statement, `%name = op operand... key=value...`, and the literals in it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.text.source import ParseError, describe_character, did_you_mean, quote

_HEAD = re.compile(r"[ \t]*%([A-Za-z0-9_]+)[ \t]*=[ \t]*([^ \t]+)")
_PARTIAL_HEAD = re.compile(r"[ \t]*(%[A-Za-z0-9_]+[ \t]*(=[ \t]*)?)?")
_TOKEN = re.compile(r'(?:[a-z]+=\[[^][]*\]|message="(?:[^"\\]|\\.)*+")[^ \t]*|[^ \t]+')
_WORD = re.compile(r"[^ \t]+")
_STRANGER = re.compile(r"[^\t -~]")
_INTEGER = re.compile(r"(-?)0*([0-9]{1,40})")
_FLOAT = re.compile(
    r"-?inf|nan|-?(?:[0-9]++\.[0-9]*+|\.[0-9]++|[0-9]++(?=[eE]))(?:[eE][-+]?[0-9]+)?"
)

# A place in a statement: an operand's position, an attribute's key, or None for the op.
Place = int | str | None


def read_literal(token: str) -> Scalar | None:
    """The value that `token` spells, not yet rounded or checked for size."""
    if integer := _INTEGER.fullmatch(token):
        return int(integer[1] + integer[2])
    if _FLOAT.fullmatch(token):
        return float(token)
    return {"true": True, "false": False}.get(token)


def dtype_of_literal(value: Scalar) -> DType:
    return {bool: dtypes.bool, int: dtypes.i32, float: dtypes.f32}[type(value)]


def code_of(text: str, file: str, line: int) -> str:
    """A line without its comment."""
    code = text.partition("#")[0].rstrip(" \t")
    if stranger := _STRANGER.search(code):
        reason = f"expected ASCII outside comments, found {describe_character(stranger[0])}"
        raise ParseError(reason, file, line, stranger.start() + 1, text)
    return code


@dataclass(slots=True)
class Statement:
    """A line cut into its parts. Operands and attributes are still text."""

    file: str
    line: int
    code: str
    name: str
    op: str
    operands: list[str]
    attributes: dict[str, str]

    @staticmethod
    def read(code: str, file: str, line: int) -> Statement:
        head = _HEAD.match(code)
        if not head:
            raise _bad_head(code, file, line)
        statement = Statement(file, line, code, head[1], head[2], [], {})
        for k, token in enumerate(_TOKEN.findall(code, head.end())):
            key, equals, value = token.partition("=")
            if not equals and not statement.attributes:
                statement.operands.append(token)
            elif not equals:
                reason = f"expected operands before attributes, found {quote(token)} after one"
                raise statement.error(reason, k)
            elif not (key and value):
                reason = f"expected `key=value` with no space around `=`, found {quote(token)}"
                raise statement.error(reason, k)
            elif value[0] == "[" and "]" not in value:
                raise statement.error(
                    f"expected a flat list closed by `]`, found {quote(value)}", k
                )
            elif key in statement.attributes:
                raise statement.error(f"expected {quote(key + '=')} once, found it again", k)
            else:
                statement.attributes[key] = value
        return statement

    def error(self, reason: str, place: Place = None, item: int | None = None) -> ParseError:
        """An error at a place, and at an `item` of the list there. Position -1 is the name."""
        head = _HEAD.match(self.code)
        assert head
        start = head.start(2)
        if place == -1:
            start = head.start(1) - 1
        elif place is not None:
            if isinstance(place, str):
                place = len(self.operands) + list(self.attributes).index(place)
            start = list(_TOKEN.finditer(self.code, head.end()))[place].start()
            if item is not None:
                items = _WORD.finditer(self.code, self.code.index("[", start) + 1)
                start = next(word for k, word in enumerate(items) if k == item).start()
        return ParseError(reason, self.file, self.line, start + 1, self.code)

    def mismatch(self, expected: str, place: int | str, hint: str = "") -> ParseError:
        """The error for an operand or attribute that is not what was `expected`."""
        token = self.operands[place] if isinstance(place, int) else self.attributes[place]
        return self.error(f"{self.op}: expected {expected}, found {quote(token)}{hint}", place)

    def integer(self, place: int | str, least: int, most: int) -> int:
        token = self.operands[place] if isinstance(place, int) else self.attributes[place]
        value = read_literal(token)
        if type(value) is not int or not least <= value <= most:
            raise self.mismatch(f"an integer literal from {least} to {most}", place)
        return value

    def items(self, key: str) -> list[str]:
        value = self.attributes[key]
        if value[0] != "[" or value[-1] != "]":
            raise self.mismatch(f"a list, such as `{key}=[2 3]`", key)
        return value[1:-1].split()

    def integers(self, key: str, least: int, most: int) -> tuple[int, ...]:
        values = []
        for k, item in enumerate(self.items(key)):
            value = read_literal(item)
            if type(value) is not int or not least <= value <= most:
                expected = f"integers from {least} to {most}"
                raise self.bad_item(expected, key, k, item)
            values.append(value)
        return tuple(values)

    def bad_item(self, expected: str, key: str, position: int, item: str) -> ParseError:
        hint = "; lists are separated by spaces" * ("," in item)
        reason = f"{self.op}: expected {expected} in `{key}=`, found {quote(item)}{hint}"
        return self.error(reason, key, position)

    def word(self, key: str, choices: Collection[str]) -> str:
        word = self.attributes[key]
        if word not in choices:
            raise self.mismatch(either(choices), key, did_you_mean(word, choices))
        return word


def either(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _bad_head(code: str, file: str, line: int) -> ParseError:
    partial = _PARTIAL_HEAD.match(code)
    assert partial
    expected = "an op" if partial[2] else "`=`" if partial[1] else "`%name = op ...`"
    rest = code[partial.end() :].split()
    found = quote(rest[0]) if rest else "the end of the line"
    return ParseError(f"expected {expected}, found {found}", file, line, partial.end() + 1, code)
