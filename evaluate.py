"""The same as `mcekiss evaluate`; see --help."""

import sys

from mcekiss_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
