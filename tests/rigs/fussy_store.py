"""moto's S3 on loopback, behind a wrapper that records each call and may refuse it."""

import io
import logging
import re
import ssl
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

BUCKET = "lab"
# An HTTP status, and S3's code for the error.
Refusal = tuple[int, str]
DENIED, NOT_IMPLEMENTED = (403, "AccessDenied"), (501, "NotImplemented")


@dataclass
class Call:
    name: str
    key: str
    access_key: str
    is_presigned: bool


def name_of(method: str, key: str, query: dict[str, list[str]]) -> str:
    """As in S3's reference."""
    if "delete" in query:
        return "DeleteObjects"
    if "uploads" in query:
        return "CreateMultipartUpload" if key else "ListMultipartUploads"
    if "uploadId" in query:
        ends = {"POST": "CompleteMultipartUpload", "DELETE": "AbortMultipartUpload"}
        return ends.get(method, "UploadPart")
    return f"{method.title()}Object" if key else "ListObjects"


class FussyStore:
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.refuse: Callable[[Call], Refusal | None] = lambda _: None
        self.calls: list[Call] = []
        self.moto = create_backend_app("s3")
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        # The servers of one process share their objects.
        if BUCKET not in self.backend.buckets:
            self.backend.create_bucket(BUCKET, "us-east-1")
        self.bucket = self.backend.buckets[BUCKET]
        self.lock = threading.Lock()
        self.server = make_server("127.0.0.1", 0, self.serve, threaded=True, ssl_context=tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.port}"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def close(self) -> None:
        self.server.shutdown()
        s3_backends.reset()

    def serve(self, request: dict[str, Any], respond: Callable[..., object]) -> Iterable[bytes]:
        body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        key = request["PATH_INFO"].removeprefix(f"/{BUCKET}").removeprefix("/")
        query = parse_qs(request["QUERY_STRING"], keep_blank_values=True)
        signed = request.get("HTTP_AUTHORIZATION", request["QUERY_STRING"])
        signer = re.search(r"Credential=(\w+)", signed)
        name = name_of(request["REQUEST_METHOD"], key, query)
        call = Call(name, key, signer[1] if signer else "", "X-Amz-Signature" in query)
        with self.lock:
            self.calls.append(call)
            if refusal := self.refuse(call):
                respond(f"{refusal[0]} Refused", [("Content-Type", "application/xml")])
                return [f"<Error><Code>{refusal[1]}</Code></Error>".encode()]
            return list(self.moto(request | {"wsgi.input": io.BytesIO(body)}, respond))

    def objects(self, folder: str) -> dict[str, bytes]:
        """By their names in the folder. A test's `refuse` may call this too."""
        keys = [key for key in list(self.bucket.keys) if key.startswith(f"{folder}/")]
        return {key.removeprefix(f"{folder}/"): self.bucket.keys[key].value for key in keys}

    def put(self, key: str, contents: bytes) -> None:
        self.backend.put_object(BUCKET, key, contents)

    def unfinished_uploads(self) -> list[str]:
        return sorted(upload.key_name for upload in self.bucket.multiparts.values())
