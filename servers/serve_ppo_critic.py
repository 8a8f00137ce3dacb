#!/usr/bin/env python3
"""The same as `aligner serve-critic`. Its keys are in examples/conf/gpt_ppo_critic.yaml."""

import sys

from aligner.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve-critic", *sys.argv[1:]]))
