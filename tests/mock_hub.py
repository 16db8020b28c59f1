"""As much of the Hugging Face hub as downloads need, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MEMBERS_TOKEN = "hf_member"
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.lists_files = self.has_error_codes = True
        self.gated, self.broken_files, self.downloads = set(), set(), []
        self.folders = {}  # by repository, and by branch or commit

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, name, branch="main"):
        """The folder to put the repository's files in."""
        folder = self.root / hashlib.sha1(f"{name} {branch}".encode()).hexdigest()
        folder.mkdir()
        self.folders.setdefault(name, {}).update({branch: folder, folder.name: folder})
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if not (match := _FILE.fullmatch(path) or (hub.lists_files and _LISTING.fullmatch(path))):
            return self.reply(404)
        name, revision, *file = match.groups()
        if name not in hub.folders:
            return self.refuse(401 if hub.has_error_codes else 404, "RepoNotFound")
        if file and name in hub.gated and self.headers["Authorization"] != f"Bearer {MEMBERS_TOKEN}":
            return self.refuse(403, "GatedRepo")
        if not (folder := hub.folders[name].get(revision)):
            return self.refuse(404, "RevisionNotFound")
        if not file:
            names = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]
            return self.reply(
                200, json.dumps([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names]).encode()
            )
        if file[0] in hub.broken_files:
            return self.reply(418)
        if not (folder / file[0]).is_file():
            return self.refuse(404, "EntryNotFound")
        content = (folder / file[0]).read_bytes()
        hub.downloads += file if self.command == "GET" else []
        return self.reply(
            200, content, {"X-Repo-Commit": folder.name, "ETag": hashlib.sha1(content).hexdigest()}
        )

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code} if self.server.has_error_codes else {})

    def reply(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
