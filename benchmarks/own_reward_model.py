"""The whole way on rated sentences: pairs, a distilgpt2 reward model, its server, PPO against it, and another judge.

    python benchmarks/own_reward_model.py SENTENCES.jsonl FOLDER

Each line has a `text`, and a `rating` from -4 to 4.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from measuring import quiet

from aligner import RewardClient
from aligner.serving.ports import free_port

ALIGNER = [sys.executable, "-m", "aligner"]
HELD_OUT, STEPS, PAIRS_IN_A_STEP = 500, 50, 16
_SECONDS = 3600


def draw_pairs(sentences: Path) -> list[tuple[str, str]]:
    """A rating of 1 or more against one of -1 or less. No sentence is in two pairs."""
    ratings = {row["text"]: row["rating"] for row in map(json.loads, sentences.read_text().splitlines())}
    good, bad = ([text for text, rating in ratings.items() if sign * rating >= 1] for sign in (1, -1))
    for texts in (good, bad):
        random.Random(len(texts)).shuffle(texts)
    return list(zip(good, bad, strict=False))


def served_accuracy(folder: Path, pairs: list[tuple[str, str]]) -> float:
    port = free_port("127.0.0.1", set())
    settings = (
        f"rm_model_file={folder}/rm/model",
        f"inference.port={port}",
        f"exp_manager.explicit_log_dir={folder}/server",
    )
    server = subprocess.Popen([*ALIGNER, "serve-reward", *settings])
    try:
        client = RewardClient(f"127.0.0.1:{port}", timeout=600, retries=100)
        good, bad = (client.score(texts) for texts in zip(*pairs, strict=True))
        return float((good > bad).mean())
    finally:
        server.terminate()
        server.wait(60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    quiet()
    folder, pairs = arguments.folder, draw_pairs(arguments.sentences)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pairs.jsonl").write_text(
        "".join(json.dumps({"chosen": a, "rejected": b}) + "\n" for a, b in pairs[HELD_OUT:])
    )
    training = [
        "pretrained_checkpoint.restore_from_path=distilbert/distilgpt2",
        f"exp_manager.explicit_log_dir={folder}/rm",
        f"trainer.rm={{max_steps:{STEPS},save_interval:0}}",
        f"model={{global_batch_size:{PAIRS_IN_A_STEP},optim:{{lr:5e-5}}}}",
        f"model.data.data_prefix.train={folder}/pairs.jsonl",
    ]
    subprocess.run([*ALIGNER, "train-reward", *training], check=True, timeout=_SECONDS)
    print(f"The server ranks {served_accuracy(folder, pairs[:HELD_OUT]):.1%} of {HELD_OUT} held-out pairs rightly.")
    ppo = [
        f"run_dir={folder}/ppo",
        f"reward.rm_model_file={folder}/rm/model",
        f"critic.pretrained_checkpoint.restore_from_path={folder}/rm/model",
        "reward.model.regression.attribute_weights=null",
    ]
    subprocess.run([*ALIGNER, "run", "--config-name=sentiment", *ppo], check=True, timeout=_SECONDS)
    judge = Path(__file__).with_name("judge_sentiment.py")
    subprocess.run([sys.executable, judge, folder / "ppo"], check=True, timeout=_SECONDS)


if __name__ == "__main__":
    main()
