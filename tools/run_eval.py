"""`pretrain eval` as a script."""

import sys

from pretrain.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
