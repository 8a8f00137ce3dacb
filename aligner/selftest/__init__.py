"""`aligner selftest`: checks on tiny models that this machine's devices give the right numbers."""
