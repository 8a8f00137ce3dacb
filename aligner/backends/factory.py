"""Builds the back end that a layout asks for, on every rank."""

from dataclasses import replace
from functools import partial

from aligner.backends.collective import CollectiveBackend
from aligner.backends.interfaces import RankBackend
from aligner.backends.spec import ModelSpec
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.models.model_files import with_weights
from aligner.models.parallelism import check_layout, layout_for


def create_backend(spec: ModelSpec, ranks: Ranks) -> CollectiveBackend:
    check_layout(spec.files, spec.layout)
    spec = replace(spec, files=with_weights(spec.files))
    return CollectiveBackend(ranks, ranks.create_on_every_rank(partial(local_backend, spec)), spec)


def local_backend(spec: ModelSpec, world: World) -> RankBackend:
    """This rank's part. Each engine is imported only where it is used, as that takes seconds."""
    spec = replace(spec, layout=layout_for(spec.files, spec.layout))
    if spec.layout.backend == "megatron":
        from aligner.backends.megatron.shims import import_megatron

        import_megatron(on_cpu=world.compute.device.type != "cuda")
        from aligner.backends.megatron.backend import MegatronBackend

        return MegatronBackend(spec, world)
    if world.size > 1:
        from aligner.backends.hf.sharded import ShardedBackend

        return ShardedBackend(spec, world)
    from aligner.backends.hf.backend import HFBackend

    return HFBackend(spec, world)
