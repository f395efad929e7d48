"""The same as `mcekiss train`; see --help."""

import sys

from mcekiss_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
