"""Files as people save them, the files that `url=` names, errors' places, and the limits."""

import hashlib
import importlib.metadata
import os
import pickle
from types import SimpleNamespace

import pytest

from uop_ir import ParseError, parse
from uop_ir.loops.nest import MAX_LOOP_DEPTH
from uop_ir.text import calls, limits, parser, source

PLAIN = "# café\n%a = stack 1 2\n%b = reshape %a shape=[2 1]\n"


def refusal(text, **keywords):
    with pytest.raises(ParseError) as caught:
        parse(text, **keywords)
    return caught.value


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-8-sig"),
        "\ufeff" + PLAIN,
        PLAIN.replace(" ", "\t"),
        PLAIN.replace("\n", "  \n\n  "),
        PLAIN.rstrip(),
        PLAIN + "# \u201cquoted\u201d\u00a0and\u2028%c = nonsense\x0c%d",
    ],
)
def test_harmless_ways_of_saving_change_nothing(saved):
    assert parse(saved).names == parse(PLAIN).names


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        *((PLAIN.encode(codec), "UTF-16") for codec in ("utf-16", "utf-16-le", "utf-16-be")),
        (PLAIN.encode("utf-32"), "UTF-32"),
        (PLAIN.encode("latin-1"), "Latin-1"),
        (PLAIN.replace("\n", "\r"), "lone CR"),
        ("%a = add 1\u00a02", "no-break space"),
        ("%a = cast 1 dtype=\u201cf32\u201d", "smart quote"),
        ("%a = add 1 \u22122", "use `-`"),
        (PLAIN + "\ufeff%c = const 1", "byte order mark"),
        ("%a = add 1 2\x00", "control character"),
    ],
)
def test_other_ways_get_a_message_that_names_the_cause(saved, cause):
    assert cause in refusal(saved).reason


def test_an_error_shows_its_line_with_a_caret():
    error = refusal("%a = const 1\n\n%b = mull %a 2\n", path="dir/p.uir")
    assert str(error).splitlines() == [
        "dir/p.uir:3:6: expected an op, found `mull`; did you mean `mul`?",
        "    %b = mull %a 2",
        "         ^",
    ]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_caret_finds_an_item_far_along_a_line():
    error = refusal(f"%a = buffer 1001 dtype=i32 slot=0 data=[{'1 ' * 500}2.5 {'1 ' * 500}]")
    _, shown, caret = str(error).splitlines()
    assert shown[caret.index("^") :].startswith("2.5") and len(shown) < 120


RAW = (1).to_bytes(4, "little") + (258).to_bytes(4, "little")
DIGEST = hashlib.sha256(RAW).hexdigest()


def with_url(url, digest=DIGEST):
    return f"%a = buffer 2 dtype=i32 slot=0 url={url} sha256={digest}"


@pytest.fixture
def program(tmp_path):
    folder = tmp_path / "my lab é"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "a..b").write_bytes(RAW)
    (tmp_path / "outside").write_bytes(RAW)
    (folder / "near").symlink_to("data/a..b")
    (folder / "far").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    (folder / "circle").symlink_to("circle")
    os.mkfifo(folder / "pipe")
    return folder / "p.uir"


@pytest.mark.parametrize("url", ["data/a..b", "./data//a..b", "near"])
def test_a_path_starts_at_the_programs_folder(program, url):
    [array] = parse(with_url(url), path=program).arrays()
    assert array.tolist() == [1, 258] and array.flags.writeable


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *((url, "relative path") for url in ("../outside", "/data", "a+b", "a\\b", "http://a/b")),
        *((url, "inside the program's folder") for url in ("far", "up/outside")),
        *((url, "expected a file at") for url in ("missing", "data", "pipe", "circle")),
        ("a" * 300, "file at"),
    ],
)
def test_a_path_must_name_a_file_inside_that_folder(program, url, cause):
    assert cause in refusal(with_url(url), path=program).reason


def test_a_digest_is_lower_case_and_must_match(program):
    assert "lower-case" in refusal(with_url("near", DIGEST.upper()), path=program).reason
    assert DIGEST in refusal(with_url("near", "0" * 64), path=program).reason


def test_https_goes_to_the_installed_fetcher(program, monkeypatch):
    asked, fetchers = [], []

    def fetch(url, sha256, size):
        asked.append((url, sha256, size))
        if url.endswith("gone"):
            raise OSError("404 Not Found")
        return program.parent / "near"

    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: fetchers)
    assert "uop-data" in refusal(with_url("https://example.invalid/a")).reason
    fetchers.append(SimpleNamespace(load=lambda: fetch))
    assert parse(with_url("https://example.invalid/a?b=c")).arrays()[0].tolist() == [1, 258]
    assert asked == [("https://example.invalid/a?b=c", DIGEST, 8)]
    assert "404" in refusal(with_url("https://example.invalid/gone")).reason


def chain(first, step, count):
    return "\n".join([f"%0 = {first}", *(f"%{k + 1} = {step.format(k)}" for k in range(count))])


def test_rank_and_elements_are_limited():
    parse(f"%a = expand 1 shape=[{'1 ' * limits.MAX_RANK}]\n%b = expand 1 shape=[{2**20} {2**20}]")
    assert "32 axes" in refusal(chain("const 1", "stack %{}", limits.MAX_RANK + 1)).reason
    assert "elements" in refusal(f"%b = expand 1 shape=[{2**20} {2**20} 2]").reason
    assert "elements" in refusal(f"%a = expand 1 shape=[{2**15} {2**15}]\n%b = matmul %a %a").reason


def test_call_depth_and_params_are_limited():
    error = refusal(chain("const 1", "call %{}", limits.MAX_CALL_DEPTH + 1))
    assert "depth" in error.reason and error.line == limits.MAX_CALL_DEPTH + 2
    error = refusal(chain("const 1", "param {} dtype=i32", calls.MAX_PARAMS + 1))
    assert "params" in error.reason and error.line == calls.MAX_PARAMS + 2


def test_loop_depth_is_limited():
    ranges = "".join(f"%r{k} = range 1\n" for k in range(MAX_LOOP_DEPTH + 1))
    parse(ranges + chain("const 0", "add %{0} %r{0}", MAX_LOOP_DEPTH))
    assert (
        "nested" in refusal(ranges + chain("const 0", "add %{0} %r{0}", MAX_LOOP_DEPTH + 1)).reason
    )


def test_source_size_and_nodes_are_limited(monkeypatch):
    assert "lines" in refusal("\n" * limits.MAX_LINES + "%a = const 1").reason
    monkeypatch.setattr(parser, "MAX_NODES", 50)
    assert refusal(chain("const 1", "add %{} 1", 60)).line == 51
    monkeypatch.setattr(source, "MAX_SOURCE_BYTES", 2**20)
    assert "1 MiB" in refusal(b" " * (2**20 + 1)).reason
