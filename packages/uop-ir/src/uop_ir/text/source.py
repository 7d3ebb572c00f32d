"""A program's text, and errors that point into it.

The error for a misspelt op:

    prog.uir:2:6: expected an op, found `mull`; did you mean `mul`?
        %b = mull %a 2
             ^
"""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Iterable

from uop_ir.errors import InvalidGraphError
from uop_ir.text.limits import MAX_LINES, MAX_SOURCE_BYTES

_SHOWN = 50  # characters on either side of the caret
_LONE_RETURN = re.compile(r"\r(?!\n|\Z)")


class ParseError(InvalidGraphError):
    """An invalid program. `line` and `column` count from 1, and `text` is that line.

    `related` point at other lines that are part of the mistake, such as the other access of a race.
    """

    related: tuple[ParseError, ...] = ()

    def __init__(self, reason: str, file: str, line: int, column: int, text: str) -> None:
        super().__init__(reason, file, line, column, text)
        self.reason, self.file, self.line, self.column, self.text = reason, file, line, column, text

    def __str__(self) -> str:
        return "\n".join(error._pointer() for error in (self, *self.related))

    def _pointer(self) -> str:
        head = f"{self.file}:{self.line}:{self.column}: {self.reason}"
        if not self.text:
            return head
        at = self.column - 1
        start, stop = max(at - _SHOWN, 0), at + _SHOWN
        before = "..." * (start > 0) + _printable(self.text[start:at])
        rest = _printable(self.text[at:stop]) + "..." * (stop < len(self.text))
        return f"{head}\n    {before}{rest}\n    {' ' * len(before)}^"


def quote(token: str) -> str:
    return f"`{_printable(token[:_SHOWN])}{'...' * (len(token) > _SHOWN)}`"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the closest choice, or nothing if none is close."""
    from difflib import get_close_matches  # only errors need it

    close = get_close_matches(word[:_SHOWN].lower(), list(choices), 1)
    return f"; did you mean `{close[0]}`?" if close else ""


def describe_character(character: str) -> str:
    """What a character that cannot be in a statement is, and what was probably meant."""
    name = unicodedata.name(character, "control character").lower()
    if character == "\ufeff":
        name, advice = "byte order mark", "; only the start of a file may have one"
    elif character.isspace():
        advice = "; use an ordinary space"
    elif "quotation" in name:
        name, advice = f"smart quote, {name}", "; nothing needs quotes here"
    elif "minus" in name or unicodedata.category(character) == "Pd":
        advice = "; use `-`"
    else:
        advice = ""
    return f"U+{ord(character):04X} ({name}){advice}"


def read_lines(source: str | bytes, file: str) -> list[str]:
    """The lines of a program, without a byte order mark or line ends."""
    if len(source) > MAX_SOURCE_BYTES:
        reason = f"expected at most {MAX_SOURCE_BYTES >> 20} MiB of text, found more"
        raise ParseError(f"{reason}; put large data in files, with `url=`", file, 1, 1, "")
    text = (source if isinstance(source, str) else _decode(source, file)).removeprefix("\ufeff")
    if text.count("\n", 0, -1) >= MAX_LINES:
        raise ParseError(f"expected at most {MAX_LINES} lines, found more", file, 1, 1, "")
    if lone := _LONE_RETURN.search(text):  # a comment would swallow the lines after it
        reason = "expected LF or CRLF line ends, found a lone CR; save the file with LF"
        raise _error_after(text[: lone.start()], reason, file)
    return text.replace("\r", "").split("\n")


def _decode(data: bytes, file: str) -> str:
    wide = None
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        wide = "UTF-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[:4].count(0) == 2:
        wide = "UTF-16"
    if wide:
        raise ParseError(f"expected UTF-8, found {wide}; save the file as UTF-8", file, 1, 1, "")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        found = f"the byte 0x{data[error.start]:02x}, perhaps of Latin-1 or Windows-1252"
        reason = f"expected UTF-8, found {found}; save the file as UTF-8"
        raise _error_after(data[: error.start].decode("utf-8-sig"), reason, file) from None


def _error_after(text: str, reason: str, file: str) -> ParseError:
    last = text.rpartition("\n")[2]
    return ParseError(reason, file, text.count("\n") + 1, len(last) + 1, last)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
