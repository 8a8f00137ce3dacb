import pytest

from aligner.cli import main
from tests.support import chat, environments, episodes, tiny
from tests.support.processes import new_port

FILE = environments.__file__


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("aligner.launch.start_up.begin_start_up", lambda: None)
    policy = episodes.save_policy(tmp_path / "policy", chat.tokenizer())

    def run(*overrides, records=({"question": "Sum?", "answer": 2},) * 2):
        actor = [
            f"pretrained_checkpoint.restore_from_path={policy}",
            f"model.data.data_prefix.train={tiny.write_prompts(tmp_path / 'records.jsonl', records)}",
            "trainer.ppo={advantage_estimator:reinforce_plus_plus,val_check_interval:0}",
            "model.ppo.num_rollout_samples=2",
        ]
        own = [setting if setting.startswith("reward.") else f"actor.{setting}" for setting in actor + list(overrides)]
        return main(["check", f"run_dir={tmp_path}/run", *own]), *capsys.readouterr()

    return run


def test_one_episode_is_printed_with_its_mask_and_no_reward_server_is_needed(check):
    records = [{"opening": "Go.", "results": [["On.\x1b[2J", 0.5, False], ["", 1, True]]}] * 2
    code, out, err = check(episodes.factory("Scripted"), records=records)
    assert code == 0 and "reward:" not in out, err
    assert [line.strip() for line in out.splitlines() if line.startswith("  mask")] == [
        "mask 0 (21 tokens): '[user]Go.;[assistant]'",
        "mask 1 (9 tokens, reward 0.5): 'RESPONSE</s>'",
        "mask 0 (26 tokens): ';[user]On.\\x1b[2J;[assistant]'",
        "mask 1 (9 tokens, reward 1): 'RESPONSE</s>'",
    ]


def test_the_first_tool_is_really_called_and_calls_that_cannot_be_parsed_are_warned_of(check, caplog):
    code, out, err = check(episodes.tools("add"), "reward.reward_function=aligner.rewards:final_number")
    assert code == 0 and "[tool]2;[assistant]'" in out, err
    assert """writes a tool call as 'C{"name": "add",""" in caplog.text


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
def test_a_table_needs_no_prompt_column_if_the_environment_writes_the_prompt(check, tmp_path, name):
    (tmp_path / name).write_text("level,opening\n1,Go.\n\n2,Run.\n".replace(",", "," if "csv" in name else "\t"))
    code, out, err = check(episodes.factory("Gymnasium"), f"model.data.data_prefix.train={tmp_path / name}")
    assert code == 0 and "2 training and 0 validation records" in out, err


def test_one_argument_of_the_factory_can_be_set_by_itself(check):
    code, out, err = check(f"environment.factory={FILE}:Letters", "environment.kwargs.turns=1")
    assert code == 0 and out.count("mask 1 (") == 1, err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["environment.factory=gone.py:Game"], "there is no file"),
        (["environment.factory=game.py"], "file.py:name or module:name"),
        ([f"environment.factory={FILE}:Lost"], "has no class or function Lost"),
        ([f"environment.factory={FILE}:Broken"], "cannot be called with environment.kwargs={}"),
        ([episodes.factory("add", a=1, b=2)], "has no method reset"),
        ([episodes.factory("Letters"), episodes.tools("add")], "factory and tools each give the environment"),
        ([episodes.tools("Letters")], "For a class, use environment.factory"),
        ([episodes.tools("add", "add")], "two tools named add"),
        ([episodes.tools("add")], "reward"),
        ([episodes.tools("add"), "model.data.apply_chat_template=false"], "need a chat template"),
        ([episodes.factory("Letters"), "trainer.ppo.reward_clip=1"], "reward_clip changes an episode's total"),
        ([episodes.factory("Letters"), "trainer.ppo.whiten_rewards=true"], "whiten_rewards changes an episode's"),
        (["environment.max_turns=3"], "max_turns needs an environment"),
        ([episodes.factory("Gymnasium"), "model.data.data_prefix.train=null"], "nothing would end the run"),
        (
            [episodes.factory("Gymnasium"), "model.encoder_seq_length=30", "model.ppo.length_params.max_length=2"],
            "a turn",
        ),
    ],
)
def test_each_mistake_is_named(check, settings, message):
    code, _, err = check(*settings)
    assert code == 2 and message in err, err


def test_a_template_that_refuses_results_and_a_server_that_is_down_are_named(check, tmp_path):
    (tmp_path / "template.jinja").write_text(tiny.TEMPLATE)
    code, _, err = check(episodes.tools("add"), f"model.data.chat_template={tmp_path}/template.jinja")
    assert code == 2 and "the chat template refuses a tool's result (no tools)" in err, err
    code, _, err = check(f"environment.url=127.0.0.1:{new_port()}")
    assert code == 2 and "Start the OpenEnv server" in err, err
