"""Where transformers lets a batch's length change a sequence's numbers, each sequence still gets those it has alone."""

import numpy as np
import pytest
import torch
import transformers

from aligner.backends.interfaces import Row
from aligner.models.length_effects import rope_switches
from aligner.models.model_files import open_model
from tests.support import backends, plain, runs, tiny

SWITCH = 8
FACTORS = {"short_factor": [1.0, 1.2], "long_factor": [3.0, 16.0], "original_max_position_embeddings": SWITCH}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 8.0, **FACTORS}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "attn_scale": 2.0}
IS_OLD = transformers.__version__.startswith("5.17.")
SPARSE = "minimax_m3_sparse" if IS_OLD else "indexed_attention"
BLOCKS = {"layer_types": [SPARSE] * 2, "index_block_size": 4, "index_topk_blocks": 2, "index_head_dim": 4}
BLOCKS |= {"index_n_heads": 2, "rotary_dim": 2, "dense_intermediate_size": 16, "shared_intermediate_size": 16}
MODELS = {
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH}),
    "longrope in a packable model": ("llama", {"rope_parameters": LONGROPE}),
    "longrope with two scales": (
        "phimoe",
        {"rope_parameters": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.6}, "num_local_experts": 3},
    ),
    "longrope in some layers": (
        "gemma3_text",
        {
            "rope_parameters": {"full_attention": LONGROPE, "sliding_attention": PLAIN_ROPE},
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 5,
            "query_pre_attn_scalar": 4,
        },
    ),
    "longrope in complex numbers": ("llama4_text", LLAMA4 | {"rope_parameters": LONGROPE}),
    "dynamic NTK": (
        "llama",
        {"rope_parameters": PLAIN_ROPE | {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 20},
    ),
    "yarn": ("qwen2", {"rope_parameters": PLAIN_ROPE | {"rope_type": "yarn", "factor": 8.0}}),
    "attention temperature": ("llama4_text", LLAMA4 | {"floor_scale": 7}),
    "chunked attention": ("llama4_text", LLAMA4 | {"attention_chunk_size": 5}),
    "sparse attention to blocks": ("minimax_m3_vl_text", EXPERTS | BLOCKS),
    "sliding window": ("mistral", {"sliding_window": 5}),
}
TOKENS = [1, 5, 4, 6, 7, 8, 9, 3, 10, 4, 12, 7, 5, 6, 11, 3, 8, 8, 4, 2]
# Tokens and prompt lengths, on both sides of the switch. The longest fills the context of the model with dynamic NTK.
SAMPLES = [(TOKENS[:length], 2) for length in (4, SWITCH - 1, SWITCH, SWITCH + 1, SWITCH + 2, 20)]
ROWS = [backends.row(*sample) for sample in SAMPLES]
PROMPTS = [TOKENS[:length] for length in (1, 3, 3, 6, SWITCH, SWITCH + 1, 12)]


def save(folder, name, **options):
    if IS_OLD and name == "longrope in some layers":
        pytest.skip("transformers 5.17 itself fails on this model's second long sequence")
    kind, changes = MODELS[name]
    return tiny.save_model(folder, kind, **changes, **options)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize("settings", ["model.seed=1", "model.activations_checkpoint_granularity=full"])
def test_scores_and_gradients_are_those_of_each_sequence_alone(folder, settings):
    backend = backends.policy(folder, settings)
    reference = plain.causal(folder)
    expected = [plain.logprobs(reference, *sample)[0] for sample in SAMPLES]
    torch.cat(expected).sum().backward()
    gradient_norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters() if p.grad is not None])
    scored = backend.score(ROWS)
    step = backend.train_step(ROWS, lambda outputs, rows: outputs[:, 0].sum(), 1.0)
    for outputs in (scored, step.outputs):
        np.testing.assert_allclose(np.concatenate(outputs)[:, 0], torch.cat(expected).detach(), atol=5e-5)
    assert step.grad_norm == pytest.approx(gradient_norm.item(), rel=1e-4)


@torch.no_grad()
def test_each_token_is_sampled_as_transformers_would_from_the_tokens_before_it(folder, caplog):
    """Rows pass the switch at different steps, so a cache that was built with the short factors would show."""
    reference = plain.causal(folder)
    rules = backends.rules(folder, "length_params.min_length=6")
    for prompt, completion in zip(PROMPTS, backends.generate(backends.policy(folder), rules, PROMPTS), strict=True):
        tokens = [*prompt, *completion.tokens]
        expected = [
            reference(torch.tensor([tokens[:i]]), use_cache=False).logits[0, -1].log_softmax(-1)[tokens[i]]
            for i in range(len(prompt), len(tokens))
        ]
        np.testing.assert_allclose(completion.logprobs, expected, atol=5e-5)
    has_no_cache = IS_OLD and SPARSE in (folder / "config.json").read_text()
    assert ("cannot be decoded with a cache" in caplog.text) == has_no_cache


@torch.no_grad()
def test_neither_a_long_row_nor_a_rounded_width_changes_a_reward(tmp_path):
    backend = backends.reward(save(tmp_path, "longrope", labels=1), "inference.strip_sequence_length_to_multiple=16")
    reference = plain.classifier(tmp_path)
    rows = [Row(np.array(tokens), len(tokens) - 1) for tokens, _ in SAMPLES]
    expected = [plain.reward(reference, row.tokens).numpy() for row in rows]
    np.testing.assert_allclose(np.concatenate(backend.score(rows)), expected, atol=1e-5)
    np.testing.assert_allclose(backend.score(rows[:1])[0][0], expected[0], atol=1e-5)


def test_a_run_has_transformers_logprobs_for_rows_before_across_and_beyond_the_switch(models, reward_server, tmp_path):
    policy = save(tmp_path / "policy", "longrope")
    prompts = tiny.write_prompts(tmp_path / "p.jsonl", ["e", "egg", "hedge e", "a bed. a cafe"])
    settings = (
        f"pretrained_checkpoint.restore_from_path={policy}",
        f"model.data.data_prefix={{train:[{prompts}],validation:[{prompts}]}}",
        "model.ppo={num_rollout_samples:8,num_rollouts_per_prompt:2,length_params:{min_length:3,max_length:4}}",
        "trainer.ppo={advantage_estimator:grpo,max_steps:1,val_check_interval:0,train_on_unfinished:true}",
    )
    runs.train(models, tmp_path / "actor", reward_server, None, *settings)
    rows = runs.dump(tmp_path / "actor", 1)
    is_long = {(row["prompt_length"] > SWITCH, len(row["tokens"]) > SWITCH) for row in rows}
    assert is_long == {(False, False), (False, True), (True, True)}
    reference = plain.causal(policy).requires_grad_(False)
    for row in rows:
        expected = plain.logprobs(reference, row["tokens"], row["prompt_length"])[0]
        np.testing.assert_allclose([row["logprobs"], row["ref_logprobs"]], [expected, expected], atol=5e-5)


def test_a_context_that_ends_at_the_switch_has_none(tmp_path):
    config = open_model(str(save(tmp_path, "longrope")), "policy", "policy", None).config
    assert rope_switches(config, SWITCH) == []
    assert rope_switches(config, SWITCH + 1) == [SWITCH]
