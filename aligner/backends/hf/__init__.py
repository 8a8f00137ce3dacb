"""The back end that runs transformers' own models."""
