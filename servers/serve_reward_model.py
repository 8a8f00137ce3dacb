#!/usr/bin/env python3
"""The same as `aligner serve-reward`. Its keys are in examples/conf/inference_rm.yaml."""

import sys

from aligner.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve-reward", *sys.argv[1:]]))
