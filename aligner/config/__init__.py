"""Typed configs. Types are here; defaults and comments are in examples/conf."""
