"""The vLLM engine: the actor's side of the generator role."""
