"""Measures how long 64 episodes wait for a slow tool, and how generation grows with the turns.

python benchmarks/episodes.py [VLLM]

The policy is a small random Llama, one of whose tokens spells a whole call. Its LM head is zero and it decodes
greedily, so that token is its every turn.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from measuring import silence_transformers, write_jsonl

EPISODES = 64
STEPS = 4  # the first is not timed
CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CODE = """import time
def wait():
    time.sleep({seconds})
    return "The result, in about forty characters."
def reward(prompts, responses, rows):
    return [len(prompt) % 2 for prompt in prompts]
"""


def write_policy(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    pieces = [CALL, "</s>", *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(pieces), max_position_embeddings=2048, eos_token_id=1, **sizes))
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(folder)


def measure(folder: Path, calls: int, seconds: float, engine: list[str], episodes: int = EPISODES) -> str:
    """Each episode has `calls` turns whose call is answered, and then one more."""
    (folder / "code.py").write_text(CODE.format(seconds=seconds))
    with TemporaryDirectory(dir=folder) as run:
        actor = [
            f"pretrained_checkpoint.restore_from_path={folder}/policy",
            f"environment={{tools:'{folder}/code.py:wait',max_turns:{calls + 1}}}",
            f"model={{data:{{data_prefix:{{train:'{folder}/prompts.jsonl'}}}},optim:{{lr:0}}}}",
            f"model.ppo={{num_rollout_samples:{episodes},reference:{{enabled:false}}}}",
            "model.ppo={length_params:{max_length:1},sampling_params:{use_greedy:true}}",
            f"trainer.ppo={{max_steps:{STEPS},val_check_interval:0,save_interval:0,initial_policy_kl_penalty:0}}",
            "trainer.ppo.advantage_estimator=reinforce_plus_plus",
        ]
        settings = [f"run_dir={run}", f"reward.reward_function={folder}/code.py:reward", *(f"actor.{s}" for s in actor)]
        subprocess.run(
            [sys.executable, "-m", "aligner", "run", *settings, *engine], check=True, stdout=subprocess.DEVNULL
        )
        rows = [json.loads(line) for line in Path(run, "actor/metrics.jsonl").read_text().splitlines()[1:]]
    assert all(row["rollout/tool_calls"] == calls and not row["rollout/errors"] for row in rows)
    waited, generated = (fmean(row[f"time/{name}"] for row in rows) for name in ("wait_environment", "generate"))
    return f"{episodes} episodes, {calls} calls of {seconds} s: waited {waited:.2f} s of {generated:.2f} s"


def main() -> None:
    silence_transformers()
    vllm = [f"generator.command={program}" for program in sys.argv[1:]]
    engine = [*vllm, "actor.model.ppo.generation.engine=vllm"] if vllm else []
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_policy(folder / "policy")
        write_jsonl(folder / "prompts.jsonl", ({"question": f"{i}?"} for i in range(EPISODES * STEPS)))
        print(measure(folder, 4, 0.5, engine), flush=True)
        for calls in (3, 30):
            print(measure(folder, calls, 0, engine, episodes=16), flush=True)


if __name__ == "__main__":
    main()
