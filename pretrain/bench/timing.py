"""What every benchmark records about its timings and its machine."""

import importlib.metadata
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.runtime.versions import versions


def summary(seconds: Sequence[float]) -> dict[str, Any]:
    """`spread` is the range over the median."""
    median = statistics.median(seconds)
    return {"median": median, "spread": (max(seconds) - min(seconds)) / median, "all": list(seconds)}


def machine(device_name: str) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": device_name,
        "cpu": model and model[1],
        "cores": len(os.sched_getaffinity(0)),
        "load_average": os.getloadavg()[0],
        "versions": versions() | {"transformers": importlib.metadata.version("transformers")},
    }
