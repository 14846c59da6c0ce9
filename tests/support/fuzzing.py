"""Runs commands on damaged copies of the files that they read, under a cap on memory and time.

    python -m tests.support.fuzzing FOLDER TARGET SEED COUNT

It prints each input that ends in a traceback or a hang, and exits with 1 if there was one.
"""

import contextlib
import copy
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from pretrain.cli.main import main
from pretrain.config.explain import known_keys

EXTRA_BYTES, SECONDS = 4 * 2**30, 20
NUMBERS = [0, 1, -1, 2, 3, 0.5, 1e-320, 1e308, 2**31, 2**62, 2**64, 10**299, 10**400, float("nan"), float("inf")]
VALUES = [
    *NUMBERS * 2,
    *(None, True, False, "", " ", "a", "1", ".", "~nobody-here", "a\0b", "\ud800", "é" * 5000, "memory", "muon"),
    *([], {}, [None], [[]], [0], [2**62], ["a"], {"a": 1}, [{}], {"": {}}),
]
SNIPPETS = [b"", b"\0", b"\xff", b"\n", b"\r", b",", b";", b'"', b"-", b".", b"e999", b"[" * 3000, b"9" * 5000, b"nan"]

RUN = "sweep/a"
REPORT = ["report", "sweep", "--out", "out"]
EFFICIENCY = ["efficiency", "--baseline", RUN, "--candidate", "sweep/b", "--out", "out"]
SUBMIT = ["submit", "--config", "config.json", "--nodes", "1", "--site", "site.json", "--dry-run"]
PLAN = ["plan", "--config", "config.json"]
STATUS, VERIFY = ["status", "sweep"], ["verify", RUN]
READING_THE_INDEX = ["--set", "data.mask_documents=true", "--set", "validation.test_split=true"]
PREPARE = ["--out", "out", "--tokenizer", "data"]
# The files to damage, each with the commands that read it.
TARGETS = {
    "configs": {"config.json": [PLAN, SUBMIT], "--set": [PLAN, SUBMIT], "site.json": [SUBMIT]},
    "sweeps": {
        "sweep.json": [["sweep", "sweep.json", "--out", "new", "--dry-run"], ["plan", "--sweep", "sweep.json"]],
        "sweep/sweep-index.json": [REPORT, ["verify", "sweep"]],
    },
    "data": {
        **{
            f"data/{name}": [[*SUBMIT, *READING_THE_INDEX], ["verify", "data"]]
            for name in ("manifest.json", "train/00000-00000.idx", "train/00000-00000.sums")
        },
        **{name: [["prepare", name, *PREPARE]] for name in ("text.json", "text.csv")},
    },
    "curves": {"curve.csv": [["efficiency", "--baseline", "curve.csv", "--candidate", RUN, "--out", "out"]]},
    "runs": {
        f"{RUN}/metrics.jsonl": [REPORT, EFFICIENCY, STATUS],
        f"{RUN}/status.json": [REPORT, EFFICIENCY, STATUS, VERIFY],
        f"{RUN}/config.json": [REPORT, EFFICIENCY, STATUS, VERIFY],
        f"{RUN}/starts.jsonl": [["plan", "--config", f"{RUN}/config.json"]],
        f"{RUN}/eval.json": [REPORT, VERIFY],
        f"{RUN}/niah.json": [REPORT, VERIFY],
        f"{RUN}/checkpoints/step-00000002/checksums.json": [REPORT, VERIFY],
    },
}


class Hang(BaseException):
    pass


def with_one_value_changed(rng, content):
    places, pending = [], [content]
    while pending:
        node = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            pending.append(node[key])
    node, key = rng.choice(places)
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = copy.deepcopy(
            rng.choice(NUMBERS if type(node[key]) in (int, float) and rng.random() < 0.7 else VALUES)
        )
    return content, f"{key} = {node[key] if isinstance(node, dict) and key in node else '...'!r:.60}"


def damaged(rng, name, content):
    if name.endswith((".json", ".jsonl")) and rng.random() < 0.8:
        is_lines = name.endswith("l")
        parsed = [json.loads(line) for line in content.splitlines()] if is_lines else json.loads(content)
        parsed, what = with_one_value_changed(rng, parsed)
        return "".join(json.dumps(part) + "\n" for part in (parsed if is_lines else [parsed])).encode(), what
    start, snippet = rng.randrange(min(len(content), rng.choice([40, 10**9]))), rng.choice(SNIPPETS)
    stop = start + rng.choice([0, 1, len(snippet), 5, len(content)])
    return content[:start] + snippet + content[stop:], f"bytes {start}:{stop} = {snippet[:9]}"


def failure_of(words):
    signal.alarm(SECONDS)
    try:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.redirect_stderr(io.StringIO()):
            main(words)
    except SystemExit:
        return None
    except (Exception, Hang):
        return "".join(traceback.format_exc().splitlines(keepends=True)[-7:])
    finally:
        signal.alarm(0)
        shutil.rmtree("out", ignore_errors=True)


def fuzz(target, seed, count):
    rng, failures = random.Random(f"{target}/{seed}"), 0
    for _ in range(count):
        name, commands = rng.choice(list(TARGETS[target].items()))
        words = list(rng.choice(commands))
        if name == "--set":
            key = rng.choice([*known_keys(), "", "a." * 3000])
            value = rng.choice([json.dumps(rng.choice(VALUES))] * 4 + [rng.choice(SNIPPETS).decode("latin-1")])
            what, failure = f"{key:.40}={value:.60}", failure_of([*words, "--set", f"{key}={value}"])
        else:
            sound = Path(name).read_bytes()
            content, what = damaged(rng, name, sound)
            Path(name).write_bytes(content)
            failure = failure_of(words)
            Path(name).write_bytes(sound)
        if failure:
            failures += 1
            print(f"{words[0]} with {name}: {what}\n{failure}".encode(errors="replace").decode())
    return failures


if __name__ == "__main__":
    folder, target, seed, count = sys.argv[1:]
    os.chdir(folder)

    def hang(*_):
        raise Hang

    signal.signal(signal.SIGALRM, hang)
    # Drawing takes most of a report's time, and reads none of these files.
    Figure.savefig = lambda *_, **__: None
    cap = psutil.Process().memory_info().vms + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for commands in TARGETS[target].values():
        for words in commands:
            with contextlib.redirect_stdout(sys.stderr):
                try:
                    main(words)
                except SystemExit as ended:
                    assert not ended.code, f"{words} fails on sound files, so fuzzing it would show nothing"
            shutil.rmtree("out", ignore_errors=True)
    sys.exit(bool(fuzz(target, seed, int(count))))
