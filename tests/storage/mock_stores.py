"""Loopback servers for the requests that s3fs, gcsfs and huggingface_hub make to read files."""

import hashlib
import json
import re
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from benchmarks.loopback import HOST

DISCONNECT = (0, {}, b"")  # closes the connection without a response


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    time: float


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, store = urlsplit(self.path), self.server
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = dict(parse_qsl(url.query))
        request = Request(self.command, unquote(url.path), query, headers, time.monotonic())
        store.requests.append(request)
        response = store.inject_fault(request) or store.build_response(request)
        if response == DISCONNECT:
            return
        status, response_headers, body = response
        with suppress(ConnectionError):  # the client may have canceled the request
            self.send_response(status)
            for name, value in (response_headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class MockStore(ThreadingHTTPServer):
    """A read-only store.

    Attributes:
        root_url: The fsspec URL of the bucket or repository.
        files: The content of each file, by its path relative to `root_url`.
        requests: Every request so far.
        sent_byte_count: The bytes of file content sent so far.
        inject_fault: Returns a request's (status, headers, body), or None to serve it normally.
    """

    root_url: str
    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.endpoint = f"http://{HOST}:{self.server_port}"
        self.files, self.requests, self.sent_byte_count = {}, [], 0
        self.inject_fault = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def queue_faults(self, *responses):
        """Answer the next requests with `responses`, and return the list of those that remain."""
        remaining = list(responses)
        self.inject_fault = lambda request: remaining.pop(0) if remaining else None
        return remaining

    def compute_hash(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()

    def list_entries(self, prefix, *, recursive):
        """Return the files and the subdirectories, with a trailing slash, under `prefix`."""
        names = [name for name in sorted(self.files) if name.startswith(prefix)]
        files = [name for name in names if recursive or "/" not in name[len(prefix) :]]
        others = (name for name in names if name not in files)
        return files, sorted({name[: name.index("/", len(prefix)) + 1] for name in others})

    def build_content_response(self, request, name):
        status, body = 200, self.files[name]
        headers = {"ETag": f'"{self.compute_hash(name)}"'}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", "")):
            start, size = int(byte_range[1]), len(body)
            if start >= size:
                return self.build_error(416, "InvalidRange")
            status, body = 206, body[start : int(byte_range[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        self.sent_byte_count += len(body) if request.method == "GET" else 0
        return status, headers, body


def build_json_response(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


class MockS3(MockStore):
    root_url = "s3://bucket"

    def build_error(self, status, code):
        return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def build_response(self, request):
        if name := request.path.removeprefix("/bucket").lstrip("/"):
            if name not in self.files:
                return self.build_error(404, "NoSuchKey")
            return self.build_content_response(request, name)
        files, directories = self.list_entries(
            request.query.get("prefix", ""), recursive="delimiter" not in request.query
        )
        entries = [
            f"<Contents><Key>{name}</Key><Size>{len(self.files[name])}</Size>"
            f'<ETag>"{self.compute_hash(name)}"</ETag></Contents>'
            for name in files
        ]
        entries += (f"<CommonPrefixes><Prefix>{n}</Prefix></CommonPrefixes>" for n in directories)
        return 200, {}, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


class MockGcs(MockStore):
    root_url = "gs://bucket"

    def build_error(self, status, message):
        return build_json_response({"error": {"code": status, "message": message}}, status)

    def describe_file(self, name):
        return {
            "name": name,
            "size": str(len(self.files[name])),
            "etag": self.compute_hash(name),
            "generation": str(zlib.crc32(self.files[name]) + 1),
        }

    def build_response(self, request):
        if not (name := request.path.partition("/b/bucket/o/")[2]):
            files, directories = self.list_entries(
                request.query.get("prefix", ""), recursive="delimiter" not in request.query
            )
            items = [*map(self.describe_file, files)]
            return build_json_response({"items": items, "prefixes": directories})
        metadata = self.describe_file(name) if name in self.files else None
        if not metadata or request.query.get("generation") not in (None, metadata["generation"]):
            return self.build_error(404, "No such object")
        if request.query.get("alt") == "media":
            return self.build_content_response(request, name)
        return build_json_response(metadata)


class MockHub(MockStore):
    """A dataset repository. Parquet files are LFS files, which redirect to a CDN."""

    root_url = "hf://datasets/owner/name"

    def build_error(self, status, code):
        return status, {"X-Error-Code": code, "X-Error-Message": code}, b""

    def build_response(self, request):
        if request.path == "/api/datasets/owner/name":
            return build_json_response({"id": "owner/name"})
        if match := re.fullmatch("/api/datasets/owner/name/tree/main/?(.*)", request.path):
            files, directories = self.list_entries(f"{match[1]}/".lstrip("/"), recursive=False)
            entries = [
                {"type": "file", "path": n, "size": len(self.files[n]), "oid": self.compute_hash(n)}
                for n in files
            ]
            entries += ({"type": "directory", "path": n[:-1], "oid": "0"} for n in directories)
            return (
                build_json_response(entries) if entries else self.build_error(404, "EntryNotFound")
            )
        if not (
            match := re.fullmatch("/(cdn|datasets/owner/name/resolve/main)/(.*)", request.path)
        ):
            return self.build_error(404, "RepoNotFound")
        if (name := match[2]) not in self.files:
            return self.build_error(404, "EntryNotFound")
        if match[1] != "cdn" and name.endswith(".parquet"):
            etag = f'"{self.compute_hash(name)}"'
            return 302, {"Location": f"/cdn/{quote(name)}", "X-Linked-Etag": etag}, b""
        return self.build_content_response(request, name)
