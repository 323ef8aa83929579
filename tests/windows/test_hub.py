"""A download from a stand-in for Hugging Face's hub, whose authority only Windows' store knows."""

import hashlib
import ssl
import struct
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import programs
import pytest

SAMPLE = programs.ROOT / "samples/sample.txt"


def openssl(*words):
    programs.run(["openssl", *map(str, words)])


def certify(folder, name, *flags):
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
    openssl("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", *files, *flags)


@contextmanager
def serve(folder, context=None):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def hub(tmp_path):
    certify(tmp_path, "authority")
    authority, key = tmp_path / "authority.pem", tmp_path / "authority.key"
    # Wine 8 refuses a certificate unless it can see that it has not been revoked.
    (tmp_path / "index").touch()
    (tmp_path / "ca.cnf").write_text(f"[own]\ndatabase={tmp_path}/index\ndefault_md=sha256\n")
    signer = ["-config", tmp_path / "ca.cnf", "-name", "own", "-cert", authority, "-keyfile", key]
    openssl("ca", "-gencrl", *signer, "-crldays", 1, "-out", tmp_path / "list.pem")
    openssl("crl", "-in", tmp_path / "list.pem", "-outform", "DER", "-out", tmp_path / "list.crl")
    with serve(tmp_path) as port:
        extensions = [
            *["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"],
            *["-addext", f"crlDistributionPoints=URI:http://127.0.0.1:{port}/list.crl"],
        ]
        certify(tmp_path, "localhost", "-CA", authority, "-CAkey", key, *extensions)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "localhost.pem", tmp_path / "localhost.key")
        with serve(tmp_path / "site", context) as secure_port:
            yield f"https://localhost:{secure_port}"


def trust(wine, authority):
    """Adds it to the user's roots, in the form in which the registry holds a certificate."""
    encoded = ssl.PEM_cert_to_DER_cert(authority.read_text())
    digest = hashlib.sha1(encoded).digest()
    parts = [(3, digest), (32, encoded)]
    blob = b"".join(struct.pack("<3I", kind, 1, len(part)) + part for kind, part in parts)
    key = rf"HKCU\Software\Microsoft\SystemCertificates\Root\Certificates\{digest.hex().upper()}"
    wine.run("reg", "add", key, "/v", "Blob", "/t", "REG_BINARY", "/d", blob.hex(), "/f")


def test_the_hub_is_trusted_by_the_systems_authorities(wine, hub, tmp_path):
    vocabulary = tmp_path / "site/team/model/resolve/main/vocab.txt"
    programs.run(programs.command("shard-tool", "vocab", SAMPLE, size=300, output_file=vocabulary))
    words = ["shard-tool", "create", "--input_file=-", "--tokenizer=team/model", "--shards=1"]
    variables = {"HF_ENDPOINT": hub, "HF_HOME": wine.path(tmp_path / "缓 存")}
    options = {"cwd": tmp_path, "variables": variables, "feed": SAMPLE.read_bytes()}

    assert "certificate" in wine.run(*words, "--output_dir=shards", status=2, **options)[1]
    trust(wine, tmp_path / "authority.pem")
    wine.run(*words, "--output_dir=shards", **options)
    assert (tmp_path / "shards/vocab.txt").read_bytes() == vocabulary.read_bytes()
