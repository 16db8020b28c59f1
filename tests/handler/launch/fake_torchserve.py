"""Stands in for the JVM. It always has one open request, and a worker whose child is hard to get rid of.

The child has a session of its own, as torchrun's ranks do. The first argument is what it does on SIGTERM.
"""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

WORKER = """
import signal, subprocess, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("asked to drain", file=sys.stderr, flush=True))
subprocess.Popen(["sleep", "120"], start_new_session=True, preexec_fn=lambda: signal.signal(15, DISPOSITION))
print(flush=True)
time.sleep(120)
"""


class Stats(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"draining": True, "open_requests": 1}).encode())

    def log_message(self, *_):
        pass


def main(disposition):
    Path("model_service_worker.py").write_text(WORKER.replace("DISPOSITION", f"signal.{disposition}"))
    port = re.search(r"inference_address=.*:(\d+)", Path("config.properties").read_text())[1]
    for life in range(3):
        with subprocess.Popen([sys.executable, "model_service_worker.py"], stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            if not life:
                server = HTTPServer(("127.0.0.1", int(port)), Stats)
                threading.Thread(target=server.serve_forever, daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1])
