"""A rank that is slow to start: it waits for a file `go-on` beside its config."""

import sys
from pathlib import Path

from pretrain.cli.rank import main
from tests.support.commands import wait_for

wait_for(Path(sys.argv[sys.argv.index("--config") + 1]).with_name("go-on").exists)
main()
