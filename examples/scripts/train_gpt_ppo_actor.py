#!/usr/bin/env python3
"""The same as `aligner train-actor`. Its keys are in examples/conf/gpt_ppo_actor.yaml."""

import sys

from aligner.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-actor", *sys.argv[1:]]))
