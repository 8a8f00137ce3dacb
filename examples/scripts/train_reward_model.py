#!/usr/bin/env python3
"""The same as `aligner train-reward`. Its keys are in examples/conf/training_rm.yaml."""

import sys

from aligner.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-reward", *sys.argv[1:]]))
