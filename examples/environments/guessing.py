"""Higher or lower: find a number from 1 to 7 in three guesses. Ignoring the feedback wins at most 3 games in 7.

python examples/environments/guessing.py FOLDER writes a policy with random weights, for examples/conf/guessing.yaml.
With a further argument, such as 4, the policy is a mixture of that many experts.
"""

import sys

NUMBERS = "1234567"
GUESSES = 3


class Guess:
    def reset(self, row: dict[str, str], seed: int) -> str:
        self.secret = row["secret"]
        self.guesses_left = GUESSES
        return "?"

    def step(self, action: str) -> tuple[str, float, bool]:
        self.guesses_left -= 1
        if action == self.secret:
            return "", 1.0, True
        return "+" if action < self.secret else "-", 0.0, self.guesses_left == 0


def write_random_policy(folder: str, experts: int = 0) -> None:
    """A Llama or a Mixtral of two layers, with a token for each character of the game."""
    # At the top, these imports would delay every worker that plays the game.
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaForCausalLM, MixtralForCausalLM, PreTrainedTokenizerFast

    pieces = ["</s>", *NUMBERS, "+", "-", "?"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    model_class = MixtralForCausalLM if experts else LlamaForCausalLM
    config = model_class.config_class(
        vocab_size=len(pieces),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=16,
        bos_token_id=None,
        eos_token_id=0,
        **({"num_local_experts": experts} if experts else {}),
    )
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not all(map(str.isdecimal, sys.argv[2:])):
        sys.exit(__doc__)
    write_random_policy(sys.argv[1], *map(int, sys.argv[2:]))
