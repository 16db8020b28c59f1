"""An OpenAI-style server that answers at once, or misbehaves as told."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models = ["tiny"]
        self.api_key = None
        self.requests = []  # (path, body)
        self.faults = {}  # by the request's number, from 1
        self.barrier = None  # holds back all but the trial and the warm-up
        self.live = self.most_live = 0
        self.lock = threading.Lock()


@contextmanager
def running_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}":
            self.answer(401, {"error": "bad key"})
        elif self.path == "/v1/models":
            self.answer(200, {"data": [{"id": name} for name in self.server.models]})
        else:
            self.answer(404, {"error": "no such path"})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append((self.path, body))
            number = len(server.requests)
            server.live += 1
            server.most_live = max(server.most_live, server.live)
        if server.barrier and number > 2:
            server.barrier.wait(timeout=20)
        with server.lock:
            server.live -= 1
        fault = server.faults.get(number)
        if server.api_key and self.headers["Authorization"] != f"Bearer {server.api_key}":
            self.answer(401, {"error": "bad key"})
        elif fault == "overloaded":
            self.answer(429, {"error": "[/busy] \x1b[2J"})
        elif fault == "silent":
            self.rfile.read(1)  # until the client gives up
            self.close_connection = True
        else:
            self.stream(body, fault)

    def stream(self, body, fault):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        count = body["max_tokens"] - (fault == "short")
        choice = {"delta": {"content": "a"}} if "messages" in body else {"text": "a"}
        self.send_chunk(f"data: {json.dumps({'choices': [choice]})}\n\n" * count)
        if fault == "disconnect":
            self.close_connection = True
            return
        prompt = body.get("prompt") or " ".join(each.get("content") or "" for each in body["messages"])
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {
            "prompt_tokens": length,
            "completion_tokens": count,
            "prompt_tokens_details": {"cached_tokens": length // 4},
        }
        self.send_chunk(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n")
        self.send_chunk("")

    def send_chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def answer(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
