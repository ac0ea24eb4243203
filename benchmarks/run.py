"""`python benchmarks/run.py SUITE` is `rlenvs bench SUITE`."""

import sys

from rlenvs.benchmarks.cli.main import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
