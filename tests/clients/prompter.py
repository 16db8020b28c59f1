"""Stands between a client and TorchServe, and adds a `draft` that tells a weak model what to say."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

GENERATING = ("responses", "messages", "completions")


class Relay(BaseHTTPRequestHandler):
    """Changes nothing else: the path, the headers and the reply pass as they are."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        generates = urlsplit(self.path).path.endswith(GENERATING)
        if generates:
            fields = json.loads(body)
            body = json.dumps({**fields, "draft": self.server.draft(fields)}).encode()
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=600)) as connection:
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            if generates:
                self.server.calls.append((urlsplit(self.path).path.partition("/v1/")[2], reply.status))
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.getheader("Content-Type"))
            self.end_headers()
            while piece := reply.read1():
                self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = relay

    def do_CONNECT(self):
        """It is the clients' HTTPS proxy too, so that they reach no other host."""
        self.server.refused_hosts.append(self.path)
        self.send_error(403)

    def log_message(self, *_):
        pass


@contextmanager
def prompting(server, tokenizer, script):
    """`script` gives the reply to a body. Yields the server as seen through the relay, and the relay."""

    def draft(fields):
        token_ids = [*tokenizer.encode(script(fields), add_special_tokens=False), tokenizer.eos_token_id]
        return {"token_ids": token_ids, "acceptance_threshold": 1e-9}

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.upstream, relay.draft = urlsplit(server.base_url).netloc, draft
        relay.calls, relay.refused_hosts = [], []
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{relay.server_port}"
        yield replace(server, base_url=server.base_url.replace(relay.upstream, address)), relay
        relay.shutdown()
