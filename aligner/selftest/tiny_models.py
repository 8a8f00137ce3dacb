"""Builds the self-test's models and prompts. Nothing is downloaded."""

import json
import string
from dataclasses import dataclass
from pathlib import Path

LAYERS = 2
_PIECES = ["<unk>", "<s>", "</s>", " ", *string.ascii_lowercase, "."]  # 31, which no parallel size divides
_PROMPTS = ["a", "the cat", "the cat sat on a mat", "the cat ran", "up we go.", "no", "one two three", "one two"]


@dataclass(frozen=True)
class TinyModels:
    folder: Path

    @property
    def policy(self) -> Path:
        return self.folder / "policy"

    @property
    def mixture(self) -> Path:
        return self.folder / "mixture"

    @property
    def reward(self) -> Path:
        return self.folder / "reward"

    @property
    def prompts(self) -> Path:
        return self.folder / "prompts.jsonl"

    def write(self) -> None:
        """Models with grouped heads that FlashAttention and vLLM can run. bf16 holds their weights exactly."""
        import torch
        from tokenizers import Tokenizer, decoders, models, processors
        from transformers import (
            LlamaForCausalLM,
            LlamaForSequenceClassification,
            PreTrainedTokenizerFast,
            Qwen3MoeForCausalLM,
        )

        core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(_PIECES)}, [], unk_token="<unk>"))
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        core.decoder = decoders.Fuse()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
        torch.manual_seed(0)
        # There are so many experts that a short micro-batch leaves some with no token.
        experts = {"num_experts": 32, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
        for folder, built_class, own_settings in (
            (self.policy, LlamaForCausalLM, {}),
            (self.reward, LlamaForSequenceClassification, {"num_labels": 1}),
            (self.mixture, Qwen3MoeForCausalLM, experts),
        ):
            config = built_class.config_class(
                vocab_size=len(_PIECES),
                hidden_size=64,
                intermediate_size=128,
                num_hidden_layers=LAYERS,
                num_attention_heads=4,
                num_key_value_heads=2,
                head_dim=32,
                max_position_embeddings=256,
                initializer_range=0.1,
                tie_word_embeddings=True,
                **own_settings,
            )
            model = built_class(config)
            for weight in model.parameters():
                if weight.ndim == 1:  # norms of all ones would hide a mix-up
                    weight.data += 0.2 * torch.randn_like(weight)
                weight.data = weight.data.bfloat16().float()
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        self.prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in _PROMPTS))
