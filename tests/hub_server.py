"""A stand-in for the Hub on the loopback interface, which the real client can push to and load from."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, COMMIT = "hf_dummy_token_for_tests", "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.blobs, self.commits, self.refuses_commits = {}, {}, [], False
        self.is_private = None  # Until the repository is made.
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.answer({})

    def do_POST(self):
        hub, body, path = self.server, self.body(), urlsplit(self.path).path
        if path == "/api/validate-yaml":
            self.answer({})
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials"}, 401)
        elif path == "/api/repos/create":
            asked = json.loads(body)
            if hub.is_private is None:
                hub.is_private = bool(asked.get("private")) or asked.get("visibility") == "private"
            self.answer({"url": f"{hub.url}/{asked.get('organization') or 'me'}/{asked['name']}"})
        elif "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".pt")) else "regular" for name in names}
            self.answer(
                {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}
            )
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            self.answer(
                {
                    "objects": [
                        each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}} for each in objects
                    ]
                }
            )
        elif "/commit/" in path and not hub.refuses_commits:
            entries = list(map(json.loads, body.splitlines()))
            files = [entry["value"] for entry in entries if entry["key"] in ("file", "lfsFile")]
            for entry in entries:
                if entry["key"] == "deletedFile":
                    del hub.files[entry["value"]["path"]]
            hub.commits.append(
                {
                    file["path"]: hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    for file in files
                }
            )
            hub.files |= hub.commits[-1]
            repository = path.removeprefix("/api/models/").partition("/commit/")[0]
            self.answer({"commitUrl": f"{hub.url}/{repository}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer({"error": "Storage quota exceeded"}, 400)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        content = self.server.files.get(path.partition("/resolve/")[2].partition("/")[2])
        if path.endswith("/auth-check/write"):
            self.answer({}, 200 if self.headers.get("Authorization") == f"Bearer {TOKEN}" else 401)
        elif path.startswith("/api/models/") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in self.server.files]
            self.answer(
                {"id": path.split("/", 3)[3], "sha": COMMIT, "siblings": siblings, "private": self.server.is_private}
            )
        elif path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            self.answer(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in self.server.files.items()
                ]
            )
        elif content is None:
            self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        else:
            self.answer(content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET
