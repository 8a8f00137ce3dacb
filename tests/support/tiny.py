"""Tiny models and tokenizers with seeded random weights."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

BOS = 1
EOS = 2
PIECES = ["<unk>", "<s>", "</s>", *"abcdefgh .:", "ab", "cd"]  # few, so that random responses end raggedly
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role[0] | replace('u', 'h') }}:{{ m.content }}.{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PROMPTS = ["a", "bad cab", "face", "a bed. a cafe", "hedge", "dead beef", "egg", "a bad deed", "gab", "a bad cab."]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
GATED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 4}
EXTRA = {
    "gpt2": {},  # keeps its dropout of 0.1, and has learned positions
    "gpt_neox": {"intermediate_size": 32, "rotary_pct": 1.0},
    "gemma2": GATED | {"final_logit_softcapping": 2.0, "sliding_window": 4, "query_pre_attn_scalar": 4},
    "cohere": GATED | {"logit_scale": 0.5},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8, "init_std": 0.2},
    "bloom": {},
    "mixtral": GATED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "olmoe": GATED | {"num_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": GATED | {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": GATED
    | {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 0},
    "mamba": {"state_size": 4},
    "distilbert": {"hidden_dim": 32},
    **{kind: {"intermediate_size": 32} for kind in ("bert", "albert", "electra", "roberta", "xlm-roberta")},
}


def tokenizer(pieces=PIECES, template=TEMPLATE, pad=None, single="<s> $A"):
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("c", "d")], unk_token="<unk>"))
    special = [(piece, vocabulary[piece]) for piece in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)
    core.decoder = decoders.Fuse()
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": pad}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def save_model(folder, kind="llama", labels=None, seed=0, tok=None, **changes):
    """A causal LM, or with `labels` a sequence classifier."""
    settings = SIZES | EXTRA.get(kind, GATED) | {"vocab_size": len(PIECES), "initializer_range": 0.2}
    settings |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None} | changes
    config = AutoConfig.for_model(kind, **settings, **({"num_labels": labels} if labels else {}))
    torch.manual_seed(seed)
    model = (AutoModelForSequenceClassification if labels else AutoModelForCausalLM).from_config(config)
    for weight in model.parameters() if changes.get("vocab_size") or kind == "qwen3" else ():
        if weight.ndim == 1:  # norms of all ones and biases of all zeros would hide a mix-up
            weight.data += 0.3 * torch.randn_like(weight)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):  # a buffer that comes from the checkpoint
            buffer += torch.randn_like(buffer)
    model.save_pretrained(folder)
    (tok or tokenizer()).save_pretrained(folder)
    return folder


def write_prompts(path, prompts=PROMPTS):
    records = ({"text": prompt} if isinstance(prompt, str) else prompt for prompt in prompts)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
