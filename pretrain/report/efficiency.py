"""`pretrain efficiency`: compares two sets of runs, and writes the result and its plot."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import json_bytes
from pretrain.common.ownership import Outputs, all_exist
from pretrain.common.provenance import digest
from pretrain.compare.csv_curves import NoValidation
from pretrain.compare.curves import has_test_loss, read_curve
from pretrain.compare.efficiency import compare
from pretrain.report.figures import efficiency_plot

log = logging.getLogger(__name__)


def analyse(
    baseline: Sequence[Path],
    candidate: Sequence[Path],
    out: Path,
    loss: float | None = None,
    metric: str | None = None,
    tokens_per_step: Sequence[int | None] = (None, None),
) -> dict[str, Any]:
    """Writes efficiency.json and its plot. Without a `metric`, it is the test or else the validation loss.

    `tokens_per_step` has a number for each side, for its CSV files that count steps.
    """
    for side in (baseline, candidate):
        if len({path.resolve() for path in side}) < len(side):
            raise UserError(
                "A run is listed twice on one side, which would make the confidence interval too narrow. List each run "
                "once."
            )
    if (out / "efficiency.csv").resolve() in [path.resolve() for path in (*baseline, *candidate)]:
        raise UserError(f"The result would replace {out / 'efficiency.csv'}, which is an input. Choose another --out.")
    held_out = "test" if all(map(has_test_loss, (*baseline, *candidate))) else "validation"
    try:
        sides = [
            [read_curve(path, metric or held_out, size) for path in side]
            for side, size in zip((baseline, candidate), tokens_per_step, strict=True)
        ]
    except NoValidation:
        if metric:
            raise
        log.warning("Not every run has a validation curve, so training losses are compared.")
        return analyse(baseline, candidate, out, loss, "training", tokens_per_step)
    result, *used = compare(sides[0], sides[1], loss)
    for warning in result["warnings"]:
        log.warning("%s", warning)
    result["made_from"] = [
        [run.name, digest([run.tokens.tolist(), run.loss.tolist()])] for side in sides for run in side
    ]
    labels = [f"{side}: {', '.join(result[side])}"[:48] for side in ("baseline", "candidate")]
    files = efficiency_plot(result, dict(zip(labels, used, strict=True))).files("efficiency")
    paths = [str(path.absolute()) for path in (*baseline, *candidate)]
    origin = dict(zip(paths, (curve for _, curve in result["made_from"]), strict=True))
    Outputs(out, "efficiency").publish(files | {"efficiency.json": json_bytes(result)}, origin, all_exist)
    return result
