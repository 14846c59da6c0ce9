"""How long a save of very large host tables holds training up, and what memory it adds.

python tools/benchmarks/save_pause.py --set data.path=data/sotu-4k --set optimizer.table_optimizer=rowwise
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from pretrain import api
from pretrain.checkpoint import store
from pretrain.config.load import load_config
from pretrain.model.spec.counts import count_parameters
from pretrain.runs.records import METRICS, read_records

SAVED_AT = 12


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--parameters", type=float, default=1e9, help="the disk needs up to 24 bytes for each")
    parser.add_argument("--steps", type=int, default=70)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # Four layers, with rows that are 64 wide.
        settings = [f"run_dir={scratch}/run", f"model.ngram_rows={round(options.parameters / 256)}"]
        settings += [f"train.steps={options.steps}", f"checkpoint.milestones=[{SAVED_AT}]", "checkpoint.every_steps=0"]
        config = load_config("ngram_tiny", [*settings, "validation.every_steps=0", "wandb.mode=disabled", *options.set])
        run = api.train(config, ranks=1)
        records, folder = read_records(run / METRICS).sound, store.step_folder(run, SAVED_AT)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        ended = (folder / store.CHECKSUMS).stat().st_mtime - (run / METRICS).stat().st_mtime
    seconds = [sum(record["seconds"].values()) for record in records]
    usual, tables = statistics.median(seconds[2:SAVED_AT]), count_parameters(config.model.architecture).tables
    saving = sum(seconds[SAVED_AT:]) + ended
    during = [own for step, own in enumerate(seconds[SAVED_AT:]) if sum(seconds[SAVED_AT : SAVED_AT + step]) < saving]
    before, after = (records[step]["peak_host_bytes"] for step in (SAVED_AT - 1, -1))
    print(f"{tables:,} table parameters, {size / tables:.2f} bytes each on disk, and a step of {usual:.2f} s")
    print(f"the pause: {records[SAVED_AT]['seconds']['saving'] / usual:.2f} steps")
    print(
        f"the save took {saving:.0f} s, in which {len(during)} steps lost {sum(during) / usual - len(during):.1f} more"
    )
    print(f"peak memory: {before / 2**30:.2f} GiB before it, and {after / 2**30:.2f} GiB after")


if __name__ == "__main__":
    main()
