"""As much of W&B's server as its real client needs to start, resume and log a run, on loopback."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        if self.path.endswith("file_stream"):
            files = request.get("files") or {}
            self.server.history += files.get("wandb-history.jsonl", {}).get("content", [])
            self.server.summary = files.get("wandb-summary.json", {}).get("content", [self.server.summary])[-1]
            return self.answer({})
        return self.answer({"data": self.data_for(request["query"], request.get("variables") or {})})

    def data_for(self, query, variables):
        project = {"id": "1", "name": "memory-attention", "entity": {"id": "1", "name": "team"}}
        run = {"id": "1", "name": variables.get("name"), "displayName": "run", "config": "{}", "project": project}
        history = self.server.history
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": run | {"historyLineCount": len(history)}, "inserted": not history}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "historyTail" in query:
            counts = {"historyLineCount": len(history), "eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
            state = {"summaryMetrics": self.server.summary, "historyTail": json.dumps(history[-1:])}
            stored = run | counts | state | {"wandbConfig": '{"t": 1}', "tags": []}
            return {"model": project | {"bucket": stored if history else None}}
        return {"viewer": {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}}

    def answer(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def wandb_server():
    """Yields the server, whose `environment` points a client at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.summary = [], "{}"
        server.environment = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
