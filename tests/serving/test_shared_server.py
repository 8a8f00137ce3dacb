"""One server with everything on: attributes, standardization, a function, a token, and a long queue delay."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from aligner import RequestRefused, RewardClient, ServerUnavailable
from aligner.serving.ports import check_access
from aligner.serving.protocol import text_column, token_inputs
from tests.support import functions, plain, tiny
from tests.support.processes import Server, new_port, wait_until
from tests.support.requests import BAD_REQUESTS

TOKEN = "s3cret-T0ken="


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("attributes"), "gpt2", labels=2)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    settings = (
        f"rm_model_file={model}",
        "model={encoder_seq_length:16,regression:{attribute_weights:[1,-2]},reward_standardization:{enable:true,mean:1,std:4}}",
        f"reward_function={functions.__file__}:count_letter",
        "reward_function_kwargs={letter:f}",
        "reward_function_weight=0.5",
        "reward_function_timeout_seconds=2",
        "reward_function_retries=0",
        "inference={max_queue_delay_microseconds:300000,inference_micro_batch_size:[64,128],log_interval_seconds:1}",
    )
    with Server("reward", tmp_path_factory.mktemp("shared"), *settings, env={"ALIGNER_TOKEN": TOKEN}) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def expected(model):
    reference = plain.classifier(model).requires_grad_(False)

    def reward(text):
        first, second = plain.reward(reference, tiny.tokenizer()(text).input_ids).tolist()
        return pytest.approx((first - 2 * second - 1) / 4 + 0.5 * text.count("f"), abs=1e-5)

    return reward


def score_together(server, requests):
    """Send the requests at once, so that Triton merges them. Each gives its reward, or the text of its refusal."""

    def call(inputs):
        try:
            return server.connection.infer("reward_model", inputs, 60)["rewards"].item()
        except RequestRefused as refusal:
            return str(refusal)

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(call, requests))


def test_requests_of_different_widths_merge_into_one_micro_batch(server, expected):
    texts = ["e", "ff", "a cafe", "gg"]
    rows = [np.array(row) for row in tiny.tokenizer()(texts).input_ids]
    requests = [token_inputs([row], width=10 * i) for i, row in enumerate(rows)]
    assert score_together(server, requests) == [expected(text) for text in texts]
    assert wait_until(lambda: re.search(r"4 requests in \d+ s, 4.0 rows per micro-batch", server.output), 30)


def test_bad_requests_fail_alone(server, expected):
    """A request that is merged with bad ones, or with a text over the limit, still gets its true score."""
    good = token_inputs([np.array([1, 8])])
    for field in ("tokens", "sentences"):
        bad = [inputs for inputs, message in BAD_REQUESTS if field in inputs and "max_request" not in message]
        fine = good if field == "tokens" else {"sentences": text_column(["f"])}
        replies = score_together(server, [fine, *bad, fine])
        assert replies[0] == expected("f") and replies[-1] == expected("f")
        assert all(isinstance(reply, str) and "Traceback" not in reply for reply in replies[1:-1])
    long, short = score_together(server, [{"sentences": text_column(["f" * 39])}, {"sentences": text_column(["ffff"])}])
    assert "40 tokens is too long" in long and "16 tokens" in long
    assert short == expected("ffff")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hag", "did not return within reward_function_timeout_seconds=2"),
        ("dead", "ended its process"),
        ("bad", "raised ZeroDivisionError: division by zero (functions.py line"),
        ("fade", "returned nan for row 0"),
        ("fee", "returned 0 rewards for 1 rows"),
        ("gag", "returned None"),
    ],
)
def test_a_failing_function_is_named_and_fails_one_request(server, expected, text, message):
    """A function that hangs, crashes, or returns NaN or too few rewards never gives a silent 0."""
    failed, scored = score_together(server, [{"sentences": text_column([sample])} for sample in (text, "ff")])
    assert f"count_letter {message}" in failed and server.address in failed
    assert scored == expected("ff")


def test_a_function_gets_the_response_and_the_record(server, expected):
    (reward,) = RewardClient(server.address, token=TOKEN).score_responses(["f"], ["ef"], [{"bonus": 3}])
    assert reward - 1 == expected("fef")  # one f fewer, and the bonus, at half weight


@pytest.mark.parametrize("token", [None, "wrong"])
def test_scoring_needs_the_token(server, token):
    with pytest.raises(RequestRefused, match="ALIGNER_TOKEN"):
        RewardClient(server.address, token=token).score(["a"])


def test_an_open_address_with_no_token_warns(caplog):
    for host, token, warned in (("127.0.0.1", None, False), ("0.0.0.0", TOKEN, False), ("0.0.0.0", None, True)):
        check_access(host, "inference", token, needs_token=False)
        assert ("Set ALIGNER_TOKEN" in caplog.text) == warned


def test_the_client_gives_up_at_its_deadline_or_its_last_retry(server):
    for options in ({"timeout": 0.3, "retries": 1000}, {"timeout": 1000, "retries": 2}):
        with pytest.raises(ServerUnavailable, match=r"Cannot reach the reward server at 127.0.0.1"):
            RewardClient(f"127.0.0.1:{new_port()}", **options).score(["a"])
    with pytest.raises(ServerUnavailable, match=r"No reply .* within 0.1 s"):
        RewardClient(server.address, token=TOKEN, timeout=0.1).score(["a"])


def test_sigterm_ends_it_cleanly_with_the_token_in_no_file(server, expected):
    """This stops the module's server, so it comes last."""
    arguments = server.member("tritonserver").cmdline()
    scratch_dirs = {Path(argument).parents[1] for argument in arguments if argument.endswith("model-store")}
    assert len(scratch_dirs) == 1
    scratch = scratch_dirs.pop()
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(score_together, server, [{"sentences": text_column(["hag"])}])
        time.sleep(1)
        server.process.send_signal(signal.SIGTERM)
        assert server.wait(10) == 0
    assert "did not return" in under_way.result()[0]
    wait_until(lambda: not server.family(), 5)
    assert not scratch.exists() and not list(Path("/dev/shm").glob(f"{scratch.name}-*"))
    assert not any(TOKEN in path.read_text() for path in server.folder.iterdir())
