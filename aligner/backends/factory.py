"""Builds the back end that a layout asks for, on every rank."""

from dataclasses import replace

from aligner.backends.architectures import check_layout
from aligner.backends.model_files import with_weights
from aligner.backends.protocol import Backend, ModelSpec
from aligner.backends.ranks import Ranks
from aligner.backends.world import World


def create_backend(spec: ModelSpec, ranks: Ranks) -> Backend:
    check_layout(spec.files, spec.layout)
    return ranks.create(local_backend, replace(spec, files=with_weights(spec.files)))


def local_backend(spec: ModelSpec, world: World) -> Backend:
    """This rank's part. Each engine is imported only where it is used, as that takes seconds."""
    if spec.layout.backend == "megatron":
        from aligner.backends.megatron.shims import import_megatron

        import_megatron(on_cpu=world.compute.device.type == "cpu")
        from aligner.backends.megatron.backend import MegatronBackend

        return MegatronBackend(spec, world)
    if world.size > 1:
        from aligner.backends.hf.sharded import ShardedBackend

        return ShardedBackend(spec, world)
    from aligner.backends.hf.backend import HFBackend

    return HFBackend(spec, world)
