"""What launch/train.sbatch runs before and after the ranks."""

import sys
from pathlib import Path

from pretrain.cluster import requeue
from pretrain.common.errors import UserError
from pretrain.common.progress import show_messages

if __name__ == "__main__":
    show_messages()
    moment, job, limit = sys.argv[1:]
    try:
        sys.exit({"before": requeue.before, "after": requeue.after}[moment](Path(job), int(limit)))
    except UserError as error:
        sys.exit(f"Error: {error}")
