"""Turns .nemo archives into Hugging Face folders, without nemo-toolkit."""
