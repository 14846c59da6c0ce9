"""A run's status.json, for anyone who needs to know how far the run has come."""

from pathlib import Path
from typing import Any

from pretrain.config.schema import RUN_FORMAT_VERSION
from pretrain.json_files import check_format_version, read_json


def read_status(run: Path) -> dict[str, Any]:
    """Empty if the run has not started."""
    path = run / "status.json"
    if not path.exists():
        return {}
    status = read_json(path)
    check_format_version(status, RUN_FORMAT_VERSION, path)
    return status
