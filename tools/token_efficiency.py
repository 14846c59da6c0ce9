"""`pretrain efficiency` as a script."""

import sys

from pretrain.cli.main import main

if __name__ == "__main__":
    main(["efficiency", *sys.argv[1:]])
