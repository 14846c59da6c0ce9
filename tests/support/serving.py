"""Servers on this machine, and the steps of docs/how-to/serve.md."""

import json
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from os import environ

import psutil

from tests.support.commands import PRETRAIN, ROOT, Job, free_port, run, wait_for

PAGE = ROOT / "docs/how-to/serve.md"
# vLLM's CPU kernels take heads from 32 wide, and servers refuse requests beyond the training context.
SHAPE = ["model.head_dim=32", "data.seq_len=512"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.S)


def offline_in(folder):
    return {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder / "cache")}


def _is_healthy(port):
    with suppress(urllib.error.URLError, ConnectionError):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200


@contextmanager
def server(command, folder, env=None):
    """Gives the port."""
    port, log = free_port(), folder / "server.log"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file:
        process = psutil.Popen(
            words, cwd=folder, env=environ | offline_in(folder) | (env or {}), stdout=file, stderr=subprocess.STDOUT
        )
    try:
        wait_for(lambda: process.poll() is not None or _is_healthy(port), seconds=600, pause=0.5)
        assert process.poll() is None, log.read_text()
        yield port
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


def post(port, path, **body):
    url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def fine_tune_as_the_page_says(folder, prepared):
    settings = ["model.vocab_size=400", "model.hidden_size=96", "optimizer.lr=3e-3", "optimizer.eps=1e-8"]
    job = Job(folder / "job", prepared, *SHAPE, *settings, "train.steps=100", "train.global_batch_size=2")
    job.run().ok()
    (folder / "runs" / "demo").mkdir(parents=True)
    (folder / "runs" / "demo" / "ma-seed42").symlink_to(job.path)
    (folder / "chats.jsonl").write_text(blocks("json")[0])
    export, quantize = ([*PRETRAIN, *shlex.split(line)[1:]] for line in blocks("bash")[:2])
    for command in (export, [sys.executable, "-c", blocks("python")[0]], quantize):
        run(command, cwd=folder, env=offline_in(folder)).ok()


def reply_as_the_page_says(program, folder, *options, env=None):
    (line,) = [line for line in blocks("bash") if line.startswith(f"{program.name} serve")]
    with server([program, *shlex.split(line.partition("--host")[0])[1:], *options], folder, env) as port:
        return run([sys.executable, "-c", blocks("python")[1].replace("8000", str(port))]).ok().out.strip()
