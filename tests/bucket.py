"""An in-memory loopback emulator of the Cloud Storage JSON API calls of gcsfs and TensorStore."""

import base64
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.requests = {}, {}, []
        self.generations, self.lock = itertools.count(1), threading.Lock()
        self.should_fail = lambda method, path: False
        self.location_type = "region"
        self.address = "{}:{}".format(*self.server_address)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def env(self):
        """Environment variables that direct all storage and metadata requests to this server."""
        url = f"http://{self.address}"
        metadata = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
        return dict.fromkeys(metadata, self.address) | {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
        }

    def put(self, name, content):
        self.objects[name] = content, str(next(self.generations))

    def get_metadata(self, name):
        content, generation = self.objects[name]
        times = dict.fromkeys(("updated", "timeCreated"), "2020-01-01T00:00:00.000Z")
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        fields = {"size": str(len(content)), "generation": generation, "md5Hash": digest}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name} | times | fields

    def handle_error(self, request, address):
        """Ignores connection errors, because tests kill clients."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        with self.server.lock:
            self.server.requests.append((self.command, self.path))
            is_failure = self.server.should_fail(self.command, self.path)
            status, content, headers = (
                make_response(503)
                if is_failure
                else self.route_request(self.command, self.path, body)
            )
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *arguments):
        return

    def route_request(self, method, url, body):
        path, query, bucket = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query)), self.server
        if path.startswith("/batch"):
            return self.handle_batch(body)
        if path.endswith(f"/v1/b/{BUCKET}/storageLayout"):
            return make_response(200, {"bucket": BUCKET, "locationType": bucket.location_type})
        match = re.search(rf"/v1/b/{BUCKET}(/o)?/?(.*)", path)
        if not match or not (match[1] or not match[2]):
            return make_response(404)
        name, _, target = map(unquote, match[2].partition(f"/rewriteTo/b/{BUCKET}/o/"))
        if not match[1]:
            return make_response(200, {"kind": "storage#bucket", "name": BUCKET})
        if path.startswith("/upload"):
            return self.handle_upload(query, body)
        if not name:
            return self.list_objects(query)
        if error_response := self.check_precondition(name, query) or (
            name not in bucket.objects and make_response(404)
        ):
            return error_response
        if target:
            bucket.put(target, bucket.objects[name][0])
            return make_response(200, {"done": True, "resource": bucket.get_metadata(target)})
        if method == "DELETE":
            del bucket.objects[name]
            return 204, b"", {}
        return (
            self.handle_download(name)
            if query.get("alt") == "media"
            else make_response(200, bucket.get_metadata(name))
        )

    def check_precondition(self, name, query):
        generation = self.server.objects.get(name, (b"", "0"))[1]
        if query.get("ifGenerationMatch", generation) != generation:
            return make_response(412 if generation != "0" or self.command != "GET" else 404)
        if generation != "0" and query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        return None

    def handle_download(self, name):
        content, generation = self.server.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-stored-content-length": len(content)}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        content_range = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return (
            (206, part, headers | {"Content-Range": content_range}) if part else make_response(416)
        )

    def list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(key for key in self.server.objects if key.startswith(prefix)):
            if query.get("delimiter") and "/" in name[len(prefix) :]:
                prefixes.add(name[: name.index("/", len(prefix)) + 1])
            elif query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                items.append(self.server.get_metadata(name))
        return make_response(
            200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}
        )

    def handle_upload(self, query, body):
        bucket, name = self.server, query.get("name")
        if "upload_id" in query:
            name, received = bucket.uploads[query["upload_id"]]
            body = received + body
            bucket.uploads[query["upload_id"]] = name, body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif query["uploadType"] == "resumable":
            upload_id = str(next(bucket.generations))
            bucket.uploads[upload_id] = name or json.loads(body)["name"], b""
            location = (
                f"http://{bucket.address}/upload/storage/v1/b/{BUCKET}/o?upload_id={upload_id}"
            )
            return 200, b"", {"Location": location}
        elif query["uploadType"] == "multipart":
            boundary = b"\n--" + self.headers.get_boundary().encode()
            metadata, body = (
                part.split(b"\n\n", 1)[1] for part in (b"\n" + body).split(boundary)[1:3]
            )
            name = json.loads(metadata)["name"]
        if error_response := self.check_precondition(name, query):
            return error_response
        bucket.put(name, body)
        return make_response(200, bucket.get_metadata(name))

    def handle_batch(self, body):
        urls = re.findall(r"DELETE (\S+)", body.decode())
        statuses = [self.route_request("DELETE", url, b"")[0] for url in urls]
        parts = [
            f"--mark\nContent-ID: <response-{index}>\n\nHTTP/1.1 {status} \n\n"
            for index, status in enumerate(statuses, 1)
        ]
        text = "".join(parts) + "--mark--"
        return 200, text.encode(), {"Content-Type": "multipart/mixed; boundary=mark"}


def make_response(status, document=None):
    document = document or {"error": {"code": status, "message": f"Status {status}"}}
    return status, json.dumps(document).encode(), {"Content-Type": "application/json"}
