"""Mixtures of experts on one rank, against plain transformers. on_ranks.py compares the other layouts with these."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from aligner.distributed.device import using_threads
from aligner.errors import UserError
from tests.backends.test_scoring import SAMPLES
from tests.generation.test_engine import PROMPTS
from tests.support import backends, plain
from tests.support.mixtures import MIXTURES, balancing_loss, forced_logprobs, own_experts, routers, save_mixture

BACKENDS = ["model.backend=hf", "model.backend=megatron"]
SGD = ("model.optim={name:sgd,lr:1,weight_decay:0}", "trainer.ppo.gradient_clip_val=0")
SHARING = [([1, 3, 4, 5, 6, 7, 8, 9, 3], 7), ([1, 3, 4, 5, 6, 7, 8, 4], 7), ([1, 3, 4, 5, 6, 7, 8, 5, 5], 7)]


@pytest.fixture(params=MIXTURES)
def folder(request, tmp_path):
    return save_mixture(tmp_path / "model", request.param)


def summed_logprobs(outputs, rows):
    return -outputs[:, 0].sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recomputes", ["null", "full"])
def test_a_replayed_update_equals_autograd_with_the_experts_forced(folder, tmp_path, backend, recomputes):
    """The experts are those of other weights. For equal prompts they are equal, differ in part, or are absent."""
    model = plain.causal(folder)
    older = plain.causal(save_mixture(tmp_path / "older", folder_kind(folder), seed=1))
    samples = [*SAMPLES, *SHARING, SHARING[0]]
    forced = [own_experts(older, tokens[:-1]) for tokens, _ in samples]
    forced[-3][5:] = own_experts(model, samples[-3][0][:-1])[5:]
    forced[-1] = own_experts(model, samples[-1][0][:-1])
    rows = [replace(backends.row(*sample), routed_experts=own) for sample, own in zip(samples, forced, strict=True)]
    rows[-1] = replace(rows[-1], routed_experts=None)

    passes = [forced_logprobs(model, *sample, own) for sample, own in zip(samples, forced, strict=True)]
    balancing = torch.stack([balancing_loss(seen, own) for (_, seen), own in zip(passes, forced, strict=True)]).mean()
    (3 * balancing - sum(logprobs.sum() for logprobs, _ in passes)).backward()

    settings = (backend, *SGD, "model.moe_aux_loss_coeff=3", f"model.activations_checkpoint_granularity={recomputes}")
    policy = backends.collective_policy(folder, *settings, "model.micro_batch_size=4")
    result = policy.train_step(rows, summed_logprobs, lr_factor=0.1)
    for outputs, (logprobs, _) in zip(result.outputs, passes, strict=True):
        np.testing.assert_allclose(outputs[:, 0], logprobs.detach(), atol=5e-5)
    expected = {name: weight - 0.1 * weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(dict(policy.local.named_weights()), expected, atol=1e-4, rtol=1e-4)
    assert all(router.weight.grad.abs().max() > 0.01 for router in routers(model))

    all_forced = np.concatenate(forced)
    load = [np.bincount(layer.flatten(), minlength=policy.mixture.experts) for layer in all_forced.swapaxes(0, 1)]
    own = np.concatenate([torch.stack([own for _, own in seen], 1).sort().values for _, seen in passes])
    assert result.routing.load.tolist() == np.array(load).tolist()
    assert result.routing.differing == (own != all_forced).any(-1).sum() > 0
    assert result.routing.replayed == (len(all_forced) - len(forced[-1])) * len(load)
    assert result.routing.balancing_loss == pytest.approx(balancing.item(), rel=1e-5)


def folder_kind(folder):
    return plain.causal(folder).config.model_type


@pytest.mark.parametrize("max_rows", [None, 2])
def test_the_built_in_engine_returns_the_experts_of_the_prompt_and_the_response(folder, max_rows):
    """Rows that finish early make others move in the cache, and equal prompts share their prefill."""
    prompts = [*PROMPTS, [1, 3, 4, 5, 6, 7], [1, 3, 4, 5, 6, 7], [1, 3, 4, 5, 8]]
    rules = backends.rules(folder, "replay_routing=true")
    completions = backends.generate(backends.policy(folder), rules, prompts, max_rows)
    model = plain.causal(folder)
    assert len({len(completion.tokens) for completion in completions}) > 1
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = own_experts(model, [*prompt, *completion.tokens[:-1]])
        assert completion.routed_experts.dtype == np.uint8
        assert completion.routed_experts.tolist() == expected.reshape(len(expected), -1).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_router_stays_as_it_is_under_weight_decay_and_through_a_checkpoint(tmp_path, backend):
    folder = save_mixture(tmp_path / "model", "glm4_moe")
    settings = (backend, "model.freeze_moe_router=true", "model.optim={lr:0.1,weight_decay:0.5}")
    policy = backends.collective_policy(folder, *settings)
    resumed = backends.collective_policy(folder, *settings)
    rows = [backends.row(*sample) for sample in SAMPLES]
    policy.train_step(rows, summed_logprobs, lr_factor=1)
    policy.save_weights(tmp_path / "saved")
    policy.save_optimizer(tmp_path / "resume")
    resumed.load(tmp_path / "saved", tmp_path / "resume")
    before = load_file(folder / "model.safetensors")
    after = load_file(tmp_path / "saved/model.safetensors")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".mlp.gate." in name} and len(unchanged) == 4
    for each in (policy, resumed):
        each.train_step(rows, summed_logprobs, lr_factor=1)
    assert resumed.digest() == policy.digest()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_router_tells_apart_scores_that_tie_in_bf16(tmp_path, backend):
    """Two experts' logits differ by a thousandth, and only the later one is right."""
    path = save_mixture(tmp_path, "mixtral", num_experts_per_tok=1, num_hidden_layers=1) / "model.safetensors"
    stored = {name: weight * 0 if "proj" in name else weight for name, weight in load_file(path).items()}
    stored["model.embed_tokens.weight"][:] = 1
    router = stored["model.layers.0.block_sparse_moe.gate.weight"]
    router[:] = 1
    router[2, 0] += 2**-6
    save_file(stored, path)
    policy = backends.collective_policy(tmp_path, backend, compute=replace(backends.CPU, dtype=torch.bfloat16))
    result = policy.train_step([backends.row([1, 3, 4, 5], 2)], summed_logprobs, lr_factor=0)
    assert result.routing.load.tolist() == [[0, 0, 3, 0]]


def test_megatron_exports_and_streams_the_files_that_it_read(folder, tmp_path):
    stored = load_file(folder / "model.safetensors")
    if folder_kind(folder) == "glm4_moe":  # a layer for multi-token prediction
        stored["model.layers.4.eh_proj.weight"] = torch.randn(4, 4)
        save_file(stored, folder / "model.safetensors")
    policy = backends.policy(folder, "model.backend=megatron")
    policy.export(tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), stored, atol=0, rtol=0)
    torch.testing.assert_close(dict(policy.stored_weights()), stored, atol=0, rtol=0)


def test_megatron_reads_experts_that_are_stacked_on_disk_and_names_one_that_is_missing(tmp_path):
    folder = save_mixture(tmp_path / "model", "mixtral")
    expected = backends.policy(folder, "model.backend=megatron").digest()
    stored = load_file(folder / "model.safetensors")
    save_file(plain.causal(folder).state_dict(), folder / "stacked")
    (folder / "stacked").replace(folder / "model.safetensors")
    assert backends.policy(folder, "model.backend=megatron").digest() == expected
    del stored["model.layers.1.block_sparse_moe.experts.3.w3.weight"]
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"no model.layers.1.block_sparse_moe.experts.3.w3.weight of shape \[32, 16\]"):
        backends.policy(folder, "model.backend=megatron")


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_of_a_width_that_grouped_products_refuse(tmp_path, backend):
    folder = save_mixture(tmp_path, moe_intermediate_size=6)
    model = plain.causal(folder)
    model.set_experts_implementation("eager")
    (outputs,) = backends.policy(folder, backend).score([backends.row(*SHARING[0])])
    np.testing.assert_allclose(outputs[:, 0], plain.logprobs(model, *SHARING[0])[0].detach(), atol=5e-5)


def test_a_padded_model_whose_config_asks_for_the_routers_logits(tmp_path):
    """Rules out transformers' own balancing loss, which would look for them. The export keeps the setting."""
    folder = save_mixture(tmp_path / "model", "mixtral", sliding_window=4, output_router_logits=True)
    policy = backends.policy(folder)
    (outputs,) = policy.score([backends.row(*SHARING[0])])
    np.testing.assert_allclose(outputs[:, 0], plain.logprobs(plain.causal(folder), *SHARING[0])[0].detach(), atol=5e-5)
    assert len(backends.generate(policy, backends.rules(folder), PROMPTS)) == len(PROMPTS)
    policy.export(tmp_path / "export")
    assert plain.causal(tmp_path / "export").config.output_router_logits


def test_gradients_do_not_depend_on_the_timing_of_threads(tmp_path):
    """With three or more experts for a token, the order in which their gradients are added changes the last bit."""
    folder = save_mixture(tmp_path, num_experts_per_tok=6, hidden_size=128, max_position_embeddings=512)
    rows = [backends.row(np.random.default_rng(0).integers(3, 17, 500), 1)]
    digests = set()
    with using_threads(2):
        for _ in range(3):
            policy = backends.policy(folder, *SGD)
            policy.train_step(rows, summed_logprobs, lr_factor=1)
            digests.add(policy.digest())
    assert len(digests) == 1
