"""Models behind one protocol, whichever engine runs them."""
