"""The back end that runs megatron-core: tensor, pipeline, context and data parallel."""
