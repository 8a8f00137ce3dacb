"""Prompt files, tokenizing and prompt order."""
