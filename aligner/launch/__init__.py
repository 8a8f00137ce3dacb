"""Assembling the roles, and starting and supervising them on one machine."""
