"""The maths of PPO, with no models and no I/O."""
