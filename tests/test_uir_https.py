"""`url=https://...`, from the parser through uop-data to a TLS server on loopback."""

import hashlib
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from uop_ir.cli import main

BODY = bytes([1, 0, 0, 0, 2, 1, 0, 0])
DIGEST = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *subject, *files], check=True, capture_output=True)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("UOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("UOP_DATA_MIRROR", raising=False)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket, server.asked = tls.wrap_socket(server.socket, server_side=True), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_buffer_is_fetched_once_and_checked(server, tmp_path, capsys):
    def run(path, digest=DIGEST, count=2):
        url = f"https://127.0.0.1:{server.server_port}{path}"
        (tmp_path / "program.uir").write_text(
            f"%b = buffer {count} dtype=i32 slot=0 url={url} sha256={digest}\n%x = load %b\n"
        )
        return main(["run", "--print", "%x", str(tmp_path / "program.uir")]), *capsys.readouterr()

    for refused, cause in [(run("/gone"), "404"), (run("/other", "0" * 64), DIGEST)]:
        assert refused[0] == 2 and refused[2].startswith("invalid:") and cause in refused[2]
    assert run("/pair?v=1&w=%20") == run("/elsewhere") == (0, "%x: i32[2] = [1 258]\n", "")
    status, _, err = run("/pair", count=3)
    assert status == 2 and "expected a file of 12 bytes" in err
    assert server.asked == ["/gone", "/other", "/pair?v=1&w=%20"]
