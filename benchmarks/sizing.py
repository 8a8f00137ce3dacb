"""Calculates the tables of docs/sizing.md with the estimate of `aligner check`. Only the models' shapes are needed."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import silence_transformers
from workload import MODEL

TP = "model.tensor_model_parallel_size"
PP = "model.pipeline_model_parallel_size"
OVERRIDES_70B = (
    "actor.trainer.num_nodes=8",
    f"actor.{TP}=8",
    f"actor.{PP}=4",
    "actor.model.ppo.generation_tensor_parallel_size=8",
    "critic.trainer.num_nodes=4",
    f"critic.{TP}=8",
    f"critic.{PP}=4",
    f"reward.{TP}=4",
)
VLLM = ("actor.model.ppo.generation.engine=vllm", "actor.model.ppo.buffer.steps_ahead=1", "generator.trainer.devices=8")
VLLM_70B = (
    "actor.model.ppo.generation_tensor_parallel_size=1",
    "generator.trainer.num_nodes=2",
    "generator.tensor_parallel_size=4",
)
VLLM_MEMORY_SHARE = 0.92  # its default, for a GPU that it does not share
# Llama 3's published shapes. All three have 8 key-value heads and a vocabulary of 128,256 tokens.
SHAPES = {
    "1B": {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32},
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}


@dataclass(frozen=True)
class Case:
    task: str
    gpu_gib: int
    prompt_tokens: int
    overrides: tuple[str, ...] = ()


CASES = {
    "1B": Case("gpu_1b", gpu_gib=22, prompt_tokens=512),
    "8B": Case("megatron_8b", gpu_gib=79, prompt_tokens=1024),
    "70B": Case("megatron_8b", gpu_gib=79, prompt_tokens=1024, overrides=OVERRIDES_70B),
    "8B with vLLM": Case("megatron_8b", gpu_gib=79, prompt_tokens=1024, overrides=VLLM),
    "70B with vLLM": Case("megatron_8b", gpu_gib=79, prompt_tokens=1024, overrides=OVERRIDES_70B + VLLM + VLLM_70B),
}


def write_model_configs(folder: Path, name: str) -> None:
    """Write a policy and a reward model that have a config and a tokenizer, but no weights."""
    from transformers import AutoTokenizer, LlamaConfig

    for part, head in (("policy", "CausalLM"), ("reward", "SequenceClassification")):
        config = LlamaConfig(
            **SHAPES[name],
            num_key_value_heads=8,
            vocab_size=128256,
            max_position_embeddings=8192,
            tie_word_embeddings=name == "1B",
            num_labels=1,
        )
        config.architectures = [f"LlamaFor{head}"]
        config.save_pretrained(folder / part)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / part)


def print_estimates(folder: Path, name: str) -> None:
    from aligner.check.estimate import disk_bytes, host_bytes_per_node, peak_tensor_bytes, rank_bytes
    from aligner.check.memory import GIB, TargetDevice
    from aligner.check.workload import Workload
    from aligner.config.layout import layout_of
    from aligner.config.load import load_config
    from aligner.config.run import RunConfig
    from aligner.config.value_types import Purpose
    from aligner.models.model_files import open_model

    case = CASES[name]
    config = load_config(RunConfig, [f"reward.rm_model_file={folder}/reward", *case.overrides], case.task)
    response_tokens = config.actor.model.ppo.length_params.max_length or 0
    work = Workload(
        steps=100,
        rollouts_per_step=config.actor.model.ppo.num_rollout_samples,
        mean_prompt_length=case.prompt_tokens,
        response_length=response_tokens,
        max_sequence_length=case.prompt_tokens + response_tokens,
    )
    gpu = TargetDevice("cuda", case.gpu_gib * GIB)
    purposes: dict[str, Purpose] = {"actor": "policy", "critic": "critic", "reward": "reward"}
    for role, purpose in purposes.items():
        settings = getattr(config, role)
        model = folder / ("policy" if role == "actor" else "reward")
        files = open_model(str(model), role, purpose, None)
        memory = rank_bytes(settings, files, work, gpu) / GIB
        disk = 0 if role == "reward" else disk_bytes(settings, files, config.actor, work) / GIB
        tensors = peak_tensor_bytes(settings, files, work, gpu) / GIB
        host = host_bytes_per_node(settings, files, work, gpu) / GIB
        print(
            f"{name} {role}, {layout_of(settings)}: {memory:.1f} GiB on each GPU ({tensors:.1f} in tensors), "
            f"{host:.0f} GiB on each host, {disk:.0f} GiB on disk"
        )
    if config.actor.uses_vllm:
        files = open_model(str(folder / "policy"), "generator", "policy", None)
        without_cache = rank_bytes(config.generator, files, replace(work, max_sequence_length=0), gpu)
        per_sequence = rank_bytes(config.generator, files, work, gpu) - without_cache
        sequences = (VLLM_MEMORY_SHARE * case.gpu_gib * GIB - without_cache) // per_sequence
        print(f"{name} generator: {without_cache / GIB:.1f} GiB on each GPU, and a cache for {sequences:.0f} sequences")


def main() -> None:
    silence_transformers()
    for name in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_model_configs(Path(scratch), name.split()[0])
            print_estimates(Path(scratch), name)


if __name__ == "__main__":
    main()
