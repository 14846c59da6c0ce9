"""`fetch` through the real hub clients, against a small hub on loopback, and then with that hub gone."""

import hashlib
import json
import shutil
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain.common.errors import UserError
from pretrain.data.hub import snapshot
from tests.support.commands import PRETRAIN, fingerprint_of, run
from tests.support.texts import paragraphs

COMMIT = "c0ffee" + "0" * 34
SUBSET = "- config_name: {}\n  data_files:\n  - split: train\n    path: {}\n"
CARD = f"---\nconfigs:\n{SUBSET.format('default', 'data/*/*')}{SUBSET.format('sample-10BT', 'sample/10BT/*')}---\n"


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = next((name for name in self.server.repositories if f"/{name}" in path), None)
        if name is None:
            return self.answer(b"", 200 if path == "/" else 404, {"X-Error-Code": "RepoNotFound"})
        files, (action, _, rest) = self.server.repositories[name], path.split(name)[1].strip("/").partition("/")
        inner = rest.partition("/")[2]
        if action == "resolve":
            if inner not in files:
                return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound"})
            self.server.downloads += [inner] * (self.command == "GET")
            return self.answer(files[inner], 200, {"ETag": hashlib.sha1(files[inner]).hexdigest()})
        entries = {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        entries |= {file[:i]: {"type": "directory"} for file in files for i, char in enumerate(file) if char == "/"}
        listed = [entry | {"path": file, "oid": "0" * 40} for file, entry in entries.items()]
        if action == "tree":
            recursive = "recursive=true" in self.path.lower()
            self.server.listed.append(f"{inner}{'/**' * recursive}")
            found = [
                e
                for e in listed
                if e["path"].rpartition("/")[0] == inner
                or (recursive and e["path"].startswith(inner) and e["path"] != inner)
            ]
        elif action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in listed if f"paths={entry['path']}&" in f"{asked}&"]
        else:
            found = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(json.dumps(found).encode(), 200, {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_GET

    def answer(self, body, code, headers):
        self.send_response(code)
        for key, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


@pytest.fixture
def hub(prepared):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": paragraphs(50)}), sink)
    shards = {
        f"sample/{size}/00{n}_00000.parquet": sink.getvalue().to_pybytes() for size in ("10BT", "100BT") for n in (0, 1)
    }
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloads, server.listed = [], []
    server.repositories = {
        "HuggingFaceFW/fineweb": shards | {"README.md": CARD.encode(), "data/2013/000_00000.parquet": b"huge"},
        "fla-hub/transformer-1.3B-100B": fingerprint_of(prepared / "tokenizer") | {"model.safetensors": b"large"},
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_after_fetch_the_network_is_not_needed(hub, tmp_path):
    def pretrain(*words, home="home"):
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / home),
            "HF_HUB_CACHE": str(tmp_path / home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }
        return run([*PRETRAIN, *words], env=environment, cwd=tmp_path, timeout=120)

    assert (
        f"2 files, HuggingFaceFW/fineweb at {COMMIT}"
        in pretrain("fetch", "--config", "ma_2048_20B", "--no-eval").ok().out
    )
    assert [name for name in hub.downloads if "100BT" in name or "safetensors" in name] == []
    assert "sample/10BT" in {folder.removesuffix("/**") for folder in hub.listed}
    assert not [folder for folder in hub.listed if folder.startswith("data")]
    pretrain("fetch", "--config", "ma_2048_20B", "--no-eval", "--set", "data.source=no/such").refused("no/such")
    hub.shutdown()
    hub.server_close()
    pretrain("prepare", "--config", "std_1024_mha_10B").ok()
    manifest = json.loads((tmp_path / "data" / "fineweb-10BT" / "manifest.json").read_text())
    assert manifest["settings"]["commits"] == {"HuggingFaceFW/fineweb": COMMIT}
    assert manifest["train"]["documents"] + manifest["validation"]["documents"] == 100
    # Without our record of the download, the tokenizer is as another program would have cached it.
    shutil.rmtree(tmp_path / "home" / "pretrain")
    pretrain(
        "prepare", "builtin:sotu", "--out", "own", "--tokenizer", "fla-hub/transformer-1.3B-100B", "--part", "2/2"
    ).ok()
    pretrain("prepare", "--config", "ma_2048_20B", home="empty").refused("pretrain fetch")


@pytest.mark.parametrize("failures", [2, 9])
def test_a_failed_download_is_tried_again_and_then_explained(tmp_path, monkeypatch, failures):
    calls = []

    def download(*_, **__):
        calls.append(1)
        if len(calls) <= failures:
            raise RuntimeError("CAS service error: 503 Service Unavailable")
        (tmp_path / "tokenizer.json").write_text("{}")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name, value in {
        "RETRY_PAUSES": (0, 0, 0),
        "require_network": lambda *_: None,
        "cache_folder": lambda: tmp_path,
        "record_path": lambda *_: tmp_path / "record",
    }.items():
        monkeypatch.setattr(f"pretrain.data.hub.{name}", value)
    with pytest.raises(UserError, match="503 Service") if failures > 3 else nullcontext():
        snapshot("some/one", ["*"], "*", "tokenizer")
    assert len(calls) == min(failures + 1, 4)
