"""`fetch` against a loopback server that misbehaves to order."""

import email.utils
import gzip
import hashlib
import os
import random
import shutil
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from uop_data import FetchError, download, fetch, store, wanted
from uop_data.command import main

# The hash is in the names of tests, on which workers must agree, so the header holds no time.
BODY = gzip.compress(random.Random(0).randbytes(200_000), mtime=0)
SHA = hashlib.sha256(BODY).hexdigest()


def send(body=BODY, status=200, *, cut=None, length=True, **headers):
    def reply(request):
        request.send_response(status)
        if length:
            request.send_header("Content-Length", len(body))
        for name, value in headers.items():
            request.send_header(name.replace("_", "-"), value)
        request.end_headers()
        request.wfile.write(body[:cut])

    return reply


def in_parts(size, whole):
    def reply(request):
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        part = BODY[start : start + size]
        send(part, 206, Content_Range=f"bytes {start}-{start + len(part) - 1}/{whole}")(request)

    return reply


def ranged(body=BODY, cut=None):
    def reply(request):
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        where = f"bytes {start}-{len(body) - 1}/{len(body)}"
        send(body[start:], 206 if start else 200, cut=cut, Content_Range=where)(request)

    return reply


def stall(after):
    def reply(request):
        if after:
            send(cut=after)(request)
        request.server.closing.wait(20)

    return reply


def endless(chunk, pause=0, status=200, **headers):
    def reply(request):
        send(b"", status, length=False, **headers)(request)
        while not request.server.closing.wait(pause):
            request.wfile.write(chunk)

    return reply


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("Range")))
        script = self.server.scripts.get(self.path, [send(b"", 404)])
        (script.pop(0) if len(script) > 1 else script[0])(self)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def serve(self, *replies, path="/file.gz"):
        """Answer `path` with each reply in turn, and with the last from then on."""
        self.scripts[path] = list(replies)
        return self.url + path

    def handle_error(self, request, address):
        pass  # a client that hangs up is what many of these tests are about


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.scripts, server.seen, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.closing.set()
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "UOP_DATA_MIRROR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("UOP_CACHE", str(tmp_path / "mon café"))
    return tmp_path / "mon café" / "data"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    clock = SimpleNamespace(sleep=taken.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(download, "time", clock)
    return taken


RECOVERIES = {
    "plain": [send()],
    "no_length": [send(length=False)],
    "500": [send(b"", 500), send()],
    "cut_and_range_ignored": [send(cut=70_000), send()],
    "cut_without_a_length": [send(cut=70_000, length=False), ranged()],
    "cut_again_and_again": [ranged(cut=20_000)],
    "cut_and_then_in_parts": [send(cut=70_000), in_parts(30_000, len(BODY))],
    "in_parts_of_an_unstated_whole": [in_parts(30_000, "*")],
    "redirect_with_an_endless_body": [endless(bytes(64), 0.01, 302, Location="/file.gz"), send()],
    "cut_and_range_refused": [send(cut=70_000), send(b"", 416), send()],
    "cut_and_wrong_range": [
        send(cut=70_000),
        send(BODY[80_000:], 206, Content_Range="bytes 80000-"),
        send(),
    ],
    "file_changed_between_pieces": [send(bytes(len(BODY)), cut=70_000), ranged()],
    "stall_before_headers": [stall(0), send()],
    "stall_in_body": [stall(70_000), ranged()],
    "gz_labelled_as_encoding": [send(Content_Encoding="gzip")],
    "gz_wrapped_in_gzip": [send(gzip.compress(BODY), Content_Encoding="gzip")],
}


@pytest.mark.parametrize("name", RECOVERIES)
def test_ends_in_the_right_bytes(name, server, cache):
    timeout = 0.5 if "stall" in name else 30
    path = fetch(server.serve(*RECOVERIES[name]), sha256=SHA, size=len(BODY), timeout=timeout)
    assert path.read_bytes() == BODY
    assert list(cache.iterdir()) == [path]


@pytest.mark.parametrize(("whole", "size"), [(len(BODY), None), ("*", len(BODY))])
def test_a_file_that_comes_in_many_parts_is_hashed_once(whole, size, server, cache, monkeypatch):
    hashed = []
    monkeypatch.setattr(wanted, "digest", lambda file: hashed.append(file) or store.digest(file))
    assert fetch(server.serve(in_parts(10_000, whole)), SHA, size=size).read_bytes() == BODY
    assert len(server.seen) > 20 and len(hashed) == 1


def test_parts_are_joined_when_nobody_knows_the_size(server, cache):
    assert fetch(server.serve(in_parts(30_000, "*")), SHA).read_bytes() == BODY


FAILURES = {
    "403": (send(b"", 403), "HTTP 403 Forbidden", 1),
    "404": (send(b"", 404), "HTTP 404 Not Found", 1),
    "503": (send(b"", 503), "HTTP 503 Service Unavailable (3 attempts)", 3),
    "come_back_tomorrow": (send(b"", 429, Retry_After="86400"), "retry after 86400 s", 1),
    "absurd_date": (send(b"", 503, Retry_After=f"21 Oct {10**20} 07:28:00 GMT"), "HTTP 503", 3),
    "absurd_wait": (send(b"", 503, Retry_After="9" * 400), "HTTP 503", 1),
    "always_the_first_part": (send(BODY[:9], 206, Content_Range="bytes 0-8/*"), "only a part", 3),
    "html": (send(b"\n<!DOCTYPE html><p>Please log in"), "an HTML page", 1),
    "other_file": (send(b"other"), hashlib.sha256(b"other").hexdigest(), 1),
    "always_cut": (send(cut=70_000), "the connection was cut", 3),
    "stall": (stall(0), "stalled for 0.3 s", None),
    "stall_by_trickle": (endless(b"x", 0.05), "stalled for 0.3 s", None),
    "stated_too_big": (send(BODY * 2), "too big", 1),
    "endless": (endless(bytes(65536)), "too big", 1),
    "gzip_bomb": (send(gzip.compress(bytes(10**7)), Content_Encoding="gzip"), "wrong contents", 1),
    "redirect_loop": (send(b"", 302, Location="/file.gz"), "redirects in a loop", 31),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failure_is_explained_and_leaves_nothing(name, server, cache):
    reply, reason, requests = FAILURES[name]
    url = server.serve(reply)
    with pytest.raises(FetchError) as caught:
        fetch(url, sha256=SHA, size=len(BODY), timeout=0.3 if "stall" in name else 30)
    for part in (url, reason, SHA, f"save it as {cache / SHA}"):
        assert part in str(caught.value)
    assert requests in (None, len(server.seen))
    assert list(cache.iterdir()) == []


def test_an_endless_body_of_unstated_size_is_stopped(server, monkeypatch):
    monkeypatch.setattr(wanted, "MAX_UNSTATED_SIZE", 1 << 20)
    with pytest.raises(FetchError, match="give the size"):
        fetch(server.serve(endless(bytes(65536))), SHA)


def test_a_cut_download_resumes_where_it_stopped(server):
    fetch(server.serve(send(cut=70_000), ranged()), SHA)
    assert [asked for _, asked in server.seen] == [None, "bytes=70000-"]


def test_retry_after_is_obeyed_as_seconds_and_as_a_date(server, pauses):
    date = email.utils.formatdate(time.time() + 50, usegmt=True)
    replies = send(b"", 429, Retry_After="7"), send(b"", 503, Retry_After=date), send()
    assert fetch(server.serve(*replies), SHA).read_bytes() == BODY
    assert pauses[0] == 7 and 20 < pauses[1] <= 50


def test_redirect(server):
    moved = send(b"", 301, Location=server.serve(send(), path="/new"))
    assert fetch(server.serve(moved), SHA).read_bytes() == BODY


def test_sources_are_tried_in_order(server, monkeypatch):
    monkeypatch.setenv("UOP_DATA_MIRROR", server.url + "/mine/")
    mirrors = [server.serve(send(b"<html>"), path="/b"), server.serve(send(), path="/c")]
    assert fetch(server.serve(send(b"", 403)), SHA, mirrors=mirrors).read_bytes() == BODY
    assert [path for path, _ in server.seen] == ["/mine/file.gz", "/file.gz", "/b", "/c"]


def test_one_error_lists_every_source_and_its_advice_works(server, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("UOP_DATA_MIRROR", str(tmp_path))
    url = server.serve(send(b"", 403))
    with pytest.raises(FetchError) as caught:
        fetch(url, SHA, mirrors=[server.url.replace("//", "//me:secret@") + "/gone"])
    assert str(caught.value).splitlines()[1:4] == [
        f"  {tmp_path / 'file.gz'}: No such file or directory",
        f"  {url}: HTTP 403 Forbidden",
        f"  {server.url}/gone: HTTP 404 Not Found",
    ]
    (cache / SHA).write_bytes(BODY)
    assert fetch(url, SHA) == cache / SHA


def test_a_mirror_folder_is_verified_too(server, tmp_path, monkeypatch):
    monkeypatch.setenv("UOP_DATA_MIRROR", str(tmp_path))
    (tmp_path / "file.gz").write_bytes(b"wrong")
    assert fetch(server.serve(send()), SHA).read_bytes() == BODY


def test_a_cached_file_is_reused_by_hash_and_replaced_when_damaged(server):
    url = server.serve(send())
    path = fetch(url, SHA)
    assert fetch(server.url + "/another-name", SHA.upper()) == path and len(server.seen) == 1
    path.write_bytes(BODY[:-1] + b"?")
    with pytest.raises(FetchError, match="cached copy is damaged"):
        fetch(server.url + "/gone", SHA)
    assert fetch(url, SHA).read_bytes() == BODY


def test_proxy_settings_are_honoured(server, monkeypatch):
    url = server.url + "/behind-the-proxy"
    server.serve(send(), path=url)  # only a proxy is asked for a whole URL
    monkeypatch.setenv("http_proxy", server.url)
    assert fetch(url, SHA).read_bytes() == BODY


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_ssl_cert_file_names_whom_to_trust(server, tmp_path, monkeypatch):
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    words += " -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    context, accept = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.socket.accept
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    url = server.serve(send()).replace("http:", "https:")
    for name in download.CERTIFICATE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(FetchError, match="TLS failed"):
        fetch(url, SHA)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "mistyped"))
    with pytest.raises(FetchError, match="mistyped"):
        fetch(url, SHA)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert fetch(url, SHA).read_bytes() == BODY


def test_two_processes_at_once(server, cache):
    both = threading.Barrier(2)
    url = server.serve(lambda request: (both.wait(60), send()(request)))
    command = [sys.executable, "-m", "uop_data", url, "--sha256", SHA]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [os.fsdecode(p.communicate()[0]).strip() for p in processes] == [str(cache / SHA)] * 2
    assert [path.read_bytes() for path in cache.iterdir()] == [BODY]


def test_a_killed_download_leaves_nothing(server, cache):
    halfway = threading.Event()
    url = server.serve(lambda r: (send(cut=70_000)(r), halfway.set(), stall(0)(r)))
    with subprocess.Popen([sys.executable, "-m", "uop_data", url, "--sha256", SHA]) as process:
        assert halfway.wait(60)
        process.kill()
    assert list(cache.iterdir()) == []


def test_a_cache_that_cannot_be_made_gives_way_to_a_private_folder(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UOP_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(store.tempfile, "tempdir", str(tmp_path))
    path = fetch(server.serve(send()), SHA)
    assert path.read_bytes() == BODY and path.parent.stat().st_mode & 0o077 == 0
    assert fetch(server.url + "/gone", SHA) == path


def test_requests_is_imported_only_to_download(server, tmp_path, monkeypatch):
    (tmp_path / "file.gz").write_bytes(BODY)
    monkeypatch.setenv("UOP_DATA_MIRROR", tmp_path.as_uri())
    code = f"import sys, uop_data; uop_data.fetch('{server.url}/file.gz', '{SHA}')"
    subprocess.run(
        [sys.executable, "-c", code + "; assert 'requests' not in sys.modules"], check=True
    )


def test_progress_bar(server, capsys):
    fetch(server.serve(send()), SHA, progress=True)
    assert "file.gz:" in capsys.readouterr().err


@pytest.mark.parametrize("sha256", [None, "", "abc", "../" + "0" * 61, SHA + "\n"])
def test_a_hash_is_required(sha256, server):
    with pytest.raises(ValueError, match="64 hex digits"):
        fetch(server.serve(send()), sha256)
    assert server.seen == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mnsit"], "expected mnist, shakespeare or a URL"),
        (["URL"], "needs --sha256"),
        (["URL", "--sha256", "12"], "64 hex digits"),
        (["fetch", "URL", "--sha256", "0" * 64], SHA),
    ],
)
def test_the_command_names_a_mistake(words, message, server, capsys):
    url = server.serve(send())
    assert main([url if word == "URL" else word for word in words]) == 2
    assert message in capsys.readouterr().err
