"""Reading finished and running runs."""
