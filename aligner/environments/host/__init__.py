"""What runs inside an environment's worker. It imports neither torch nor the config, so that it starts quickly."""
