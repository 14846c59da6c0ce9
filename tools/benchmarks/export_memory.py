"""The peak memory of `pretrain export`, from a made-up checkpoint of a preset's size.

python tools/benchmarks/export_memory.py ma_2048_20B --tokenizer mistral.model
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from pretrain.checkpoint import store
from pretrain.config.load import load_config
from pretrain.model.decoder import tensor_shapes

EXPORT = """
import atexit, sys
from pretrain.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main(["export", *sys.argv[1:]])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--tokenizer", required=True)
    options = parser.parse_args()
    config = load_config(options.config)
    shapes = tensor_shapes(config.model.architecture)
    # Weights only, since export reads no Adam moments; and tensors of one shape share their values.
    values = {shape: torch.randn(shape) for shape in set(shapes.values())}
    with tempfile.TemporaryDirectory() as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "export")
        staging = store.staging_folder(run, 1)
        dcp.save(
            {f"weights/{name}": values[shape] for name, shape in shapes.items()}, checkpoint_id=staging, no_dist=True
        )
        store.publish(
            staging, run, store.CheckpointMetadata(store.TrainState(1), config, {"data fingerprint": "none"}), {}
        )
        start = time.perf_counter()
        command = [sys.executable, "-c", EXPORT, run, "--out", out, "--tokenizer", options.tokenizer]
        peak_kib = int(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])
        size = sum(file.stat().st_size for file in out.iterdir())
    print(
        json.dumps({"peak_gib": peak_kib / 2**20, "export_gib": size / 2**30, "seconds": time.perf_counter() - start})
    )


if __name__ == "__main__":
    main()
