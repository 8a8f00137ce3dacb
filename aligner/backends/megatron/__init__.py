"""The back end that runs megatron-core: tensor, pipeline, context, expert and data parallel."""
