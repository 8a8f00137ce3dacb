from pathlib import Path

import pytest

from aligner.config.sweep import load_sweep
from aligner.errors import UserError

LR = "actor.model.optim.lr"


def test_each_combination_gets_a_folder_that_is_named_after_its_values():
    sweep = load_sweep(
        ["run_dir=s", f"{LR}=1e-4,0.0001,1e-5", "actor.model.seed=range(1,3)", "actor.model.optim.betas=[0.1,0.2]"]
    )
    names = ["lr=0.0001_seed=1", "lr=0.0001_seed=2", "lr=1e-05_seed=1", "lr=1e-05_seed=2"]
    assert [run.name for run in sweep.runs] == names
    last = sweep.runs[-1].config
    assert (last.actor.model.optim.lr, last.actor.model.seed, last.actor.model.optim.betas) == (1e-5, 2, [0.1, 0.2])
    assert last.critic.exp_manager.explicit_log_dir == "s/lr=1e-05_seed=2/critic"


def test_recipes_lists_and_paths_can_be_swept():
    model = "actor.pretrained_checkpoint.restore_from_path"
    assert [run.name for run in load_sweep(["recipe=grpo,dapo"]).runs] == ["recipe=grpo", "recipe=dapo"]
    betas = load_sweep(["actor.model.optim.betas=[0.1,0.2],[0.3,0.4]"]).runs
    assert [run.config.actor.model.optim.betas for run in betas] == [[0.1, 0.2], [0.3, 0.4]]
    paths = ["../é/lr=1", "../é-lr=1", "a b"]
    runs = load_sweep(["run_dir=s", f"{model}={','.join(paths)}"]).runs
    assert [run.config.actor.pretrained_checkpoint.restore_from_path for run in runs] == paths
    assert len({run.name for run in runs}) == 3 and {Path(run.config.run_dir).parent for run in runs} == {Path("s")}
    assert load_sweep([f"{LR}=0.1,0.2", "critic.model.optim.lr=0.3,0.4"]).runs[0].name == "actor.lr=0.1_critic.lr=0.3"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{LR}=0.1"], "No override has several values"),
        ([f"{LR}=0.1,fast"], "lr='fast': expected a number"),
        ([f"{LR}=interval(0,1)"], "takes a list of values"),
        ([f"{LR}=glob(*)"], "takes a list of values"),
        (["actor.model.seed=range(0,1000000000)"], "over 256 runs"),
        (["actor.model.seed=range(0,0)"], "has no values"),
        ([f"{LR}=0.1,0.2", f"{LR}=0.3"], "a later override sets it again"),
        (["run_dir=a,b"], "run_dir must be the same"),
        ([f"{LR}=0.1,0.2", "actor.exp_manager.explicit_log_dir=here"], "would be shared"),
    ],
)
def test_a_mistake_is_refused_before_any_run(overrides, message):
    with pytest.raises(UserError, match=message):
        load_sweep(overrides)
