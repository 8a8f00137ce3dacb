"""Data files, tokenizing and prompt order."""
