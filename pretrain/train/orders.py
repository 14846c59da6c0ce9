"""Turns a request to a running job into what all of its ranks must do. Only rank 0 sees the request."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.parallel.device import Device
from pretrain.runs.amending import amended, check_amendment, write_into_job
from pretrain.train.job import EXIT_FILE_VARIABLE, Job
from pretrain.train.start.preflight import check_machine

log = logging.getLogger(__name__)


class Order(NamedTuple):
    profile_steps: Sequence[int] = ()
    profile_ranks: Sequence[int] = ()
    amendment: dict[str, Any] | None = None
    refusal: str | None = None


def order_for(job: Job, device: Device, now: CheckpointMetadata, stop_step: int) -> Order:
    """A request that cannot be met never ends the job."""
    request = (job.directory and job.directory.requests.first) or {}
    step, ranks = now.train_state.step, job.layouts[1].ranks
    try:
        if amendment := request.get("amendment"):
            check_amendment(now, config := amended(job.config, amendment, now.rewinds))
            check_machine(config, layout_for(config, ranks, job.ranks_per_node), device, job.ranks_per_node)
            # Here, since whoever asked may no longer be waiting.
            if exit_file := os.environ.get(EXIT_FILE_VARIABLE):
                write_into_job(Path(exit_file).parent, amendment)
            log.info("The run is amended after step %d.", step)
            return Order(amendment=amendment)
        if max(request["ranks"]) >= ranks:
            raise UserError(f"The job has only the ranks 0 to {ranks - 1}.")
        if step == stop_step:
            raise UserError("The job has no step left.")
        return Order(range(step + 1, min(step + request["steps"], stop_step) + 1), request["ranks"])
    except (UserError, OSError) as error:
        return Order(refusal=str(error))
    except (KeyError, TypeError, ValueError):
        return Order(refusal="The job does not understand the request. Use the release that it was started with.")
