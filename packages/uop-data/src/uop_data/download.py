"""One file from one HTTP server, with retries and resumption. Only this module imports requests.

A failure that may pass (a cut, a stall, 429, 5xx) is tried again from the byte where it stopped.
Any other ends with `SourceError`, and the caller moves on to the next mirror.
"""

from __future__ import annotations

import email.utils
import gzip
import math
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

import requests
import urllib3
from tqdm import tqdm

from uop_data.errors import SourceError
from uop_data.store import CHUNK
from uop_data.wanted import Wanted, empty

ATTEMPTS = 3  # in a row that bring nothing new
FIRST_PAUSE = 0.5  # seconds; it doubles with each attempt
LONGEST_PAUSE = 60.0  # a server that asks for more is given up for the next mirror
TRICKLE = 1024  # fewer bytes than this in a whole timeout count as a stall
PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})
# requests reads only the first two. The others are OpenSSL's, which the rest of Python obeys.
CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_ONLY_A_PART = "the server sent only a part of the range"


class _PassingError(Exception):
    """A failure that another attempt may not meet. `pause` is the wait that the server asks for."""

    def __init__(self, reason: str, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.pause = pause


def download(url: str, wanted: Wanted, scratch: IO[bytes], timeout: float, progress: bool) -> None:
    """Fill `scratch` with the verified file, or raise `SourceError` with what the server did."""
    empty(scratch)
    reasons: list[str] = []
    failures = furthest = 0
    while True:
        try:
            return _attempt(url, wanted, scratch, timeout, progress)
        except SourceError as error:
            reasons.append(str(error))
            break
        except _PassingError as error:
            reasons.append(str(error))
            advanced = scratch.tell() >= furthest + TRICKLE
            failures = 1 if advanced else failures + 1
            furthest = max(furthest, scratch.tell())
            if failures == ATTEMPTS or error.pause > LONGEST_PAUSE:
                break
            time.sleep(max(error.pause, 0 if advanced else FIRST_PAUSE * 2 ** (failures - 1)))
    tries = f" ({len(reasons)} attempts)" if len(reasons) > 1 else ""
    raise SourceError(", then ".join(dict.fromkeys(reasons)) + tries)


def _attempt(url: str, wanted: Wanted, scratch: IO[bytes], timeout: float, progress: bool) -> None:
    # A server that is not offered gzip may unpack a stored .gz file, which changes its hash.
    headers = {"Accept-Encoding": "gzip"}
    if scratch.tell():
        headers["Range"] = f"bytes={scratch.tell()}-"
    try:
        with _get(url, headers, timeout) as response:
            _check_status(response, scratch)
            resumed = scratch.tell() > 0
            encoded = "gzip" in response.headers.get("Content-Encoding", "").lower()
            _receive(response, wanted, scratch, encoded, timeout, progress)
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        raise _explain(error, timeout) from None
    # A part is hashed only if it may be the last, or many parts would take quadratic time.
    length = scratch.seek(0, 2)
    whole = _whole_length(response, wanted) if response.status_code == 206 else length
    if length < whole < math.inf and length != wanted.size:
        raise _PassingError(_ONLY_A_PART)
    # "Content-Encoding: gzip" may describe the file itself, or a wrapping. The hash tells which.
    reason = wanted.mismatch(scratch)
    if reason is None or (encoded and _unwrap(wanted, scratch)):
        return
    scratch.seek(length)  # the next attempt goes on from here
    if length < whole:
        raise _PassingError(_ONLY_A_PART)
    if resumed:
        empty(scratch)
        raise _PassingError("the resumed pieces did not fit together")
    if not encoded and "Content-Length" not in response.headers and length < (wanted.size or 0):
        raise _PassingError(f"the body ended early, or was {reason}")
    raise SourceError(reason)


def _get(url: str, headers: dict[str, str], timeout: float) -> requests.Response:
    def hang_up(response: requests.Response, **_: object) -> None:
        if response.is_redirect:  # requests would read all of its body, however long
            response.close()

    trusted = next(filter(None, map(os.environ.get, CERTIFICATE_VARIABLES)), None)
    try:
        options: dict[str, Any] = {"verify": trusted or True, "hooks": {"response": hang_up}}
        return requests.get(url, headers=headers, stream=True, timeout=timeout, **options)
    except requests.RequestException:
        raise
    except OSError as error:  # there is no such file of certificates
        raise SourceError(str(error)) from None


def _whole_length(response: requests.Response, wanted: Wanted) -> float:
    """The length of the file that a 206 is a part of. The server need not say."""
    stated = re.search(r"/(\d{1,20})$", response.headers.get("Content-Range", ""))
    return int(stated[1]) if stated else wanted.size or math.inf


def _check_status(response: requests.Response, scratch: IO[bytes]) -> None:
    """Raise for a refusal; otherwise leave `scratch` holding just what precedes this body."""
    status = f"HTTP {response.status_code} {response.reason or ''}".strip()
    if response.status_code in PASSING_STATUSES:
        pause = _retry_after(response.headers.get("Retry-After", ""))
        raise _PassingError(f"{status}, retry after {pause:.0f} s" if pause else status, pause)
    if response.status_code in (206, 416):
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        if start is None or int(start[1]) > scratch.tell():
            empty(scratch)
            raise _PassingError(f"{status}, without the range asked for")
        scratch.seek(int(start[1]))
        scratch.truncate()
    elif response.status_code == 200:  # the whole file, whatever range was asked for
        empty(scratch)
    else:
        raise SourceError(status)


def _retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a count or as a date."""
    if header.strip().isdecimal():
        return float(header)
    try:
        date = email.utils.parsedate_tz(header)
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0
    except (OverflowError, ValueError):  # no calendar has such a date
        return 0.0


def _receive(
    response: requests.Response,
    wanted: Wanted,
    scratch: IO[bytes],
    encoded: bool,
    timeout: float,
    progress: bool,
) -> None:
    """Append the body to `scratch`, and stop as soon as it is too long."""
    slack = 1024 + (wanted.size or 0) // 100 if encoded else 0  # gzip makes some files longer
    stated = response.headers.get("Content-Length", "")
    total = scratch.tell() + int(stated) if stated.isdecimal() else wanted.size
    wanted.check_length(total or 0, slack=slack)
    with tqdm(
        desc=wanted.name,
        total=total,
        initial=scratch.tell(),
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not progress,
    ) as bar:
        for chunk in _chunks(response, timeout):
            wanted.check_length(scratch.tell() + len(chunk), slack=slack)
            scratch.write(chunk)
            bar.update(len(chunk))
    if stated.isdecimal() and scratch.tell() != total:
        raise _PassingError("the connection was cut")


def _chunks(response: requests.Response, timeout: float) -> Iterator[bytes]:
    """The body as it was sent, not decoded. A trickle would never trip the socket's timeout."""
    since, count = time.monotonic(), 0
    while chunk := response.raw.read1(CHUNK, decode_content=False):
        yield chunk
        count += len(chunk)
        if count >= TRICKLE:
            since, count = time.monotonic(), 0
        elif time.monotonic() - since > timeout:
            raise _PassingError(f"stalled for {timeout:g} s")


def _unwrap(wanted: Wanted, scratch: IO[bytes]) -> bool:
    """If `scratch` is the wanted file in a gzip wrapping, take that off."""
    scratch.seek(0)
    with tempfile.TemporaryFile() as plain, gzip.GzipFile(fileobj=scratch, mode="rb") as wrapped:
        try:
            wanted.copy(cast(IO[bytes], wrapped), plain)
        except (SourceError, gzip.BadGzipFile, EOFError, zlib.error):
            return False
        empty(scratch)
        plain.seek(0)
        shutil.copyfileobj(plain, scratch)
    return True


def _explain(error: Exception, timeout: float) -> Exception:
    """A few words in place of the nested text of a requests or urllib3 error."""
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    detail = getattr(cause, "strerror", None) or str(cause)
    match error:
        case requests.exceptions.SSLError():
            return SourceError(f"TLS failed: {detail}")
        case requests.exceptions.ProxyError():
            return _PassingError(f"the proxy failed: {detail}")
        case requests.Timeout() | urllib3.exceptions.TimeoutError():
            return _PassingError(f"stalled for {timeout:g} s")
        case requests.ConnectionError():
            return _PassingError(f"no connection: {detail}")
        case requests.TooManyRedirects():
            return SourceError("redirects in a loop")
        case urllib3.exceptions.ProtocolError() | urllib3.exceptions.SSLError():
            return _PassingError("the connection was cut")
    return SourceError(str(error))
