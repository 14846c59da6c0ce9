"""One rank of a training job: `deepspeed launch/pretrain.py --config C`, or one task a GPU under srun."""

import sys
from pathlib import Path

# A script's own directory leads the path, where this file would shadow the package. The checkout takes its place.
here = Path(__file__).resolve().parent
sys.path = [str(here.parent), *(entry for entry in sys.path if Path(entry).resolve() != here)]

from pretrain.cli.rank import main  # noqa: E402

if __name__ == "__main__":
    main()
