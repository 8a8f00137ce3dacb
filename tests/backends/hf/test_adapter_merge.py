"""A peft adapter's folder gives the numbers of its base model with that adapter, or is refused before weights load."""

import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from aligner.backends.hf.lora import write_merged
from aligner.backends.interfaces import Row
from aligner.backends.named_tensors import weights_digest
from aligner.check.role_model import open_role_models
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.models.model_files import open_model
from aligner.serving.description import describe_server
from aligner.serving.model_loading import load_reward_model
from aligner.serving.served_model import Scorers
from tests.reward import test_training as reward_training
from tests.support import backends, plain, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
TOKENS = [1, 5, 2, 6, 7, 8, 9, 3, 2]
ROW = backends.row(TOKENS, 3)
LAST_TOKEN = Row(np.array(TOKENS), len(TOKENS) - 1)
LORA = ("model.peft.peft_scheme=lora", "model.optim.lr=0.01")


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | changes)


def save_adapter(folder, model, config, seed=0):
    """Returns the model with the adapter attached, and not merged."""
    tuned = peft.get_peft_model(model, config).eval()
    torch.manual_seed(seed)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned.requires_grad_(False)


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_logprobs(backend, model):
    expected = plain.logprobs(model.requires_grad_(False), TOKENS, 3)[0]
    np.testing.assert_allclose(backend.score([ROW])[0][:, 0], expected, atol=5e-5)


def train(backend):
    backend.train_step([ROW], lambda outputs, _: outputs[:, 0].sum(), 1.0)
    return backend


ADAPTERS = {
    "lora": lora(),
    "dora and rslora": lora(use_dora=True, use_rslora=True),
    "a saved head": lora(modules_to_save=["lm_head"]),
    "a saved embedding and head": lora(modules_to_save=["embed_tokens", "lm_head"]),
    "saved and still tied": lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "lora on the head": lora(target_modules=["q_proj", "lm_head"]),
    "lora on the embedding": lora(target_modules=["q_proj", "embed_tokens"]),
    "some tokens": lora(trainable_token_indices=[5, 6]),
    "pissa": lora(init_lora_weights="pissa"),
    "ia3": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": peft.LoHaConfig(r=2, target_modules=["v_proj"]),
    "lokr": peft.LoKrConfig(r=2, target_modules=["v_proj"]),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if "lora" in name or "saved" in name else pytest.mark.full) for name in ADAPTERS],
)
def test_the_reference_the_policy_and_its_export_have_the_adapter(tmp_path, name):
    """The embedding is tied to the head, which rules out an update of one that leaks into the other."""
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    tuned = save_adapter(tmp_path / "adapter", plain.causal(base), ADAPTERS[name])
    assert_logprobs(backends.policy(tmp_path / "adapter", frozen=True), tuned)
    policy = backends.policy(tmp_path / "adapter", "model.optim.lr=0.01")
    assert_logprobs(policy, tuned)
    train(policy).export(tmp_path / "export")
    assert_logprobs(policy, plain.causal(tmp_path / "export"))
    assert not list(tmp_path.glob("export/adapter*"))
    resumed = backends.policy(tmp_path / "adapter")
    resumed.load(tmp_path / "export", None)
    assert resumed.digest() == policy.digest()


def test_an_adapter_beside_full_weights_applies_to_those(models, tmp_path):
    tuned = save_adapter(tmp_path, plain.causal(models.policy), lora())
    shutil.copytree(models.policy, tmp_path, dirs_exist_ok=True)
    edit_adapter(tmp_path, base_model_name_or_path="/somewhere/else")
    policy = backends.policy(tmp_path, *LORA)
    assert_logprobs(policy, tuned)
    train(policy).save_weights(tmp_path / "checkpoint")
    write_merged(tmp_path / "checkpoint", tmp_path / "export")
    assert_logprobs(policy, plain.causal(tmp_path / "export"))


def test_our_lora_trains_on_top_of_an_adapter_and_its_tokenizer(models, tmp_path):
    tuned = save_adapter(tmp_path / "adapter", plain.causal(models.policy), lora())
    tiny.tokenizer(template="{{ messages }}", pad="<unk>").save_pretrained(tmp_path / "adapter")
    policy = train(backends.policy(tmp_path / "adapter", *LORA))
    expected = plain.logprobs(tuned, TOKENS, 3)[0]
    np.testing.assert_allclose(policy.score_without_adapters([ROW])[0][:, 0], expected, atol=5e-5)
    policy.export(tmp_path / "final")
    write_merged(tmp_path / "final/adapter", tmp_path / "export")
    for folder in (tmp_path / "final", tmp_path / "export"):
        assert_logprobs(policy, plain.causal(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.chat_template, tokenizer.pad_token) == ("{{ messages }}", "<unk>")


def test_the_digest_notices_other_adapter_weights_and_another_scale(models, tmp_path):
    digests = {backends.policy(models.policy).digest()}
    for seed, alpha in [(0, 8), (1, 8), (1, 4), (1, 4)]:
        save_adapter(tmp_path, plain.causal(models.policy), lora(lora_alpha=alpha), seed)
        digests.add(backends.policy(tmp_path).digest())
    assert len(digests) == 4


@pytest.mark.parametrize(("kind", "target"), [("llama", "v_proj"), ("roberta", "value"), ("distilbert", "v_lin")])
def test_a_reward_model_gets_its_head_from_the_adapter(tmp_path, kind, target):
    base = tiny.save_model(tmp_path / "base", kind, labels=None if kind == "llama" else 3, pad_token_id=0)
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    tuned = save_adapter(tmp_path / "adapter", classifier, lora(task_type="SEQ_CLS", target_modules=[target]))
    for backend in [backends.reward, backends.critic] if kind == "llama" else [backends.reward]:
        scores = backend(tmp_path / "adapter").score([LAST_TOKEN])[0][0]
        np.testing.assert_allclose(scores, plain.reward(tuned, TOKENS), atol=1e-5)


def test_a_reward_model_with_an_adapter_beside_it_keeps_its_stored_digest_and_shows_a_new_scale(tmp_path):
    tiny.save_model(tmp_path, "bert", labels=1, pad_token_id=0)
    save_adapter(tmp_path, plain.classifier(tmp_path), lora(task_type="SEQ_CLS", target_modules=["value"]))
    config = load_config(RewardConfig, [])

    def identity():
        files = open_model(str(tmp_path), "reward", "reward", None)
        served = load_reward_model(config, config.inference, files, Ranks(World(backends.CPU)))
        return describe_server(config.inference, Scorers(reward_model=served)).identity

    before = identity()
    assert before["weights"] == weights_digest(plain.classifier(tmp_path).named_parameters(), World(backends.CPU))
    edit_adapter(tmp_path, lora_alpha=4)
    assert identity() != before


def test_a_critic_and_reward_training_start_from_a_policys_adapter(models, tmp_path):
    tuned = save_adapter(tmp_path / "adapter", plain.causal(models.policy), lora(modules_to_save=["lm_head"]))
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.tokenizer().save_pretrained(tmp_path / "merged")
    assert backends.critic(tmp_path / "adapter").digest() == backends.critic(tmp_path / "merged").digest()
    runs = [reward_training.train(tmp_path / name, tmp_path / f"from_{name}") for name in ("adapter", "merged")]
    from_adapter, from_merged = (plain.classifier(run / "model").state_dict() for run in runs)
    torch.testing.assert_close(from_adapter, from_merged, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "setting", "message"),
    [
        ({"base_model_name_or_path": "/no/such/base"}, "", "needs its base model, /no/such/base"),
        ({"base_model_name_or_path": None}, "", "which it does not name"),
        ({"peft_type": "PREFIX_TUNING"}, "", "of type PREFIX_TUNING"),
        ({"alora_invocation_tokens": [5]}, "", "with alora_invocation_tokens"),
        ({"r": 3}, "", "does not fit its base model.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "", "has no place for.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "", "it lacks.*k_proj"),
        ({}, "model.backend=megatron", "megatron back end cannot take.*peft adapter"),
    ],
)
def test_the_check_refuses_an_adapter_that_cannot_be_used(tmp_path, changes, setting, message):
    """The base model's weights are unreadable, which shows that the check does not load them."""
    base = tiny.save_model(tmp_path / "base")
    save_adapter(tmp_path / "adapter", plain.causal(base), lora())
    (base / "model.safetensors").write_text("")
    edit_adapter(tmp_path / "adapter", **changes)
    source = f"pretrained_checkpoint.restore_from_path={tmp_path / 'adapter'}"
    problems = []
    open_role_models("actor", load_config(ActorConfig, [source, *setting.split()]), problems, prefix="")
    (problem,) = problems
    assert source in problem and re.search(message, problem)
