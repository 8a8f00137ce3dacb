"""Run directories and what is saved in them."""
