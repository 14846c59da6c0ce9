"""Measures `prepare` beside bare sentencepiece, its memory at two sizes, and the loader on 20B tokens.

python tools/benchmarks/data.py --text books.jsonl.gz --tokenizer mistral.model
"""

import argparse
import gzip
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sentencepiece

from pretrain.common.files import write_json
from pretrain.data.block_sums import block_sums, sums_path
from pretrain.data.indexed import index_bytes
from pretrain.data.manifest import MANIFEST, fingerprint_of
from pretrain.data.tokenizer import Encoder, tokenizer_files, write_files

CORES = len(os.sched_getaffinity(0))
# Not ru_maxrss, which a child inherits from the process that forked it.
PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024"
PREPARE = f"""
import atexit, sys
from pretrain.cli.main import main
atexit.register(lambda: print({PEAK}))
main(["prepare", *sys.argv[1:]])
"""
LOAD = f"""
import json, sys, time
started = time.perf_counter()
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config
from pretrain.data.run_data import RunData
config = load_config("ma_2048_20B", ["data.path=" + sys.argv[1]])
run_data, layout = RunData(config), layout_for(config, 2)
run_data.verify()
run_data.train.batch(30_000 * 256, 256, layout, 0)
ready, peak = time.perf_counter(), {PEAK}
for step in range(30_001, 30_051):
    run_data.train.batch(step * 256, 256, layout, 0)
speed = 50 * config.tokens_per_step / (time.perf_counter() - ready)
size = len(run_data.corpora[0].train)
print(json.dumps(dict(tokens=size, start_seconds=ready - started, start_mib=peak, tokens_per_second=speed)))
"""


def child(code: str, *arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - start, done.stdout.splitlines()[-1]


def prepare(source: Path, tokenizer: Path) -> tuple[float, float]:
    """The whole command's seconds, and its peak MiB."""
    seconds, peak = child(PREPARE, source, "--out", source.with_suffix(".out"), "--tokenizer", tokenizer)
    shutil.rmtree(source.with_suffix(".out"))
    return seconds, float(peak)


def bare(texts: list[str], tokenizer: Path) -> float:
    """Encoding alone, of texts that are already in memory."""
    processor = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer))
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        processor.encode(texts[first : first + 1000], num_threads=CORES, return_type="numpy")
    return time.perf_counter() - start


def sparse_corpus(folder: Path, tokenizer: Path, tokens: int = 20 * 10**9, shards: int = 320) -> None:
    """A prepared directory of equal shards. The manifest is true, so training verifies it as it would a real one."""
    files, lengths = tokenizer_files(str(tokenizer)), np.full(tokens // shards // 625, 625, np.int32)
    write_files(files, folder / "tokenizer")
    entry, sums = {"documents": len(lengths), "tokens": int(lengths.sum())}, b""
    entry["sha256"] = hashlib.sha256(bytes(2 * entry["tokens"])).hexdigest()
    splits = {}
    for split, count in (("train", shards), ("validation", 1)):
        (folder / split).mkdir()
        splits[split] = {key: count * entry[key] for key in ("documents", "tokens")}
        splits[split]["shards"] = [entry | {"name": f"{shard:05d}"} for shard in range(count)]
        for prefix in (folder / split / shard["name"] for shard in splits[split]["shards"]):
            prefix.with_suffix(".idx").write_bytes(index_bytes(lengths, np.dtype(np.uint16)))
            with prefix.with_suffix(".bin").open("wb") as file:
                file.truncate(2 * entry["tokens"])
            sums = sums or block_sums([prefix.with_suffix(".bin"), prefix.with_suffix(".idx")], entry["sha256"])
            sums_path(prefix).write_bytes(sums)
    manifest = {"format_version": 1, "fingerprint": fingerprint_of(splits), "text_sha256": "0" * 64, "settings": {}}
    write_json(folder / MANIFEST, manifest | {"tokenizer": Encoder(files).description, "skipped_empty": 0, **splits})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="gzipped JSON Lines, repeated to make up the size")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a sentencepiece model")
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lines = gzip.decompress(options.text.read_bytes())
    copies = int(options.megabytes * 1e6 // len(lines)) + 1
    texts = [json.loads(line)["text"] for line in lines.splitlines()] * copies
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "text.jsonl")
        source.write_bytes(lines * copies)
        rounds = [(bare(texts, options.tokenizer), *prepare(source, options.tokenizer)) for _ in range(options.rounds)]
        bare_seconds, seconds, peak = map(statistics.median, zip(*rounds, strict=True))
        with source.open("ab") as file:
            file.writelines([lines] * 9 * copies)
        large_seconds, large_peak = prepare(source, options.tokenizer)
        sparse_corpus(Path(scratch, "sparse"), options.tokenizer)
        result = {
            "cores": CORES,
            "megabytes": len(lines) * copies / 1e6,
            "bare_seconds": bare_seconds,
            "prepare_seconds": seconds,
            "share_of_bare_speed": bare_seconds / seconds,
            "peak_mib": peak,
            "ten_times": {"seconds": large_seconds, "peak_mib": large_peak},
            "loader": json.loads(child(LOAD, Path(scratch, "sparse"))[1]),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
