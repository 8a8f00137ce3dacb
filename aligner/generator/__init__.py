"""The generator role, which runs vLLM servers for an actor."""
