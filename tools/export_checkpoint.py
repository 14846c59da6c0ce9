"""`pretrain export` as a script."""

import sys

from pretrain.cli.main import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
