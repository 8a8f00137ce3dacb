"""Puts the reward server and the critic server together."""

from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from aligner.algorithm.readout import Readout
from aligner.backends.factory import create_backend
from aligner.backends.model_files import ModelFiles
from aligner.backends.ranks import Ranks
from aligner.checkpoint.run_record import open_run, settings_of
from aligner.config.layout import layout_of
from aligner.config.schema import CriticConfig, RewardConfig
from aligner.errors import refuse
from aligner.files import remove_leftovers
from aligner.launch.inspection import inspect_roles
from aligner.launch.specs import critic_spec, reward_spec
from aligner.launch.start_up import end_start_up
from aligner.serving.critic import training_endpoints
from aligner.serving.function import RewardFunction
from aligner.serving.pytriton_fixes import libpython_dir
from aligner.serving.scoring import Scorer, Scoring
from aligner.serving.server import Server
from aligner.serving.statistics import Statistics
from aligner.training.critic import CriticLearner


def serve_reward(config: RewardConfig, token: str | None, ranks: Ranks) -> None:
    libpython_dir()
    layout, serving, files = layout_of(config), config.inference, _checked("reward", config).get("reward")
    function = RewardFunction(config) if config.reward_function else None
    rewards = _reward_scorer(config, files, ranks) if files else None
    scoring = Scoring(serving, rewards, function)
    statistics = Statistics(serving.model_name, scoring, serving.log_interval_seconds)
    server = Server("reward", serving, token, Path(config.exp_manager.explicit_log_dir), layout.data)
    end_start_up()
    with closing(function) if function else nullcontext():
        server.serve([scoring.endpoint(serving.model_name)], statistics)


def serve_critic(config: CriticConfig, token: str | None, ranks: Ranks) -> None:
    libpython_dir()
    layout, serving, folder = layout_of(config), config.trainer.ppo, Path(config.exp_manager.explicit_log_dir)
    record, models = open_run(folder, config), _checked("critic", config)
    rewards = _reward_scorer(config, models["reward"], ranks) if "reward" in models else None
    files = models["critic"]
    readout = Readout.of(config.model, files.attributes, files.notes)
    values = Scorer(files, create_backend(critic_spec(config, files), ranks), readout)
    learner = CriticLearner(config, values, record.run if record else None)
    scoring = Scoring(serving, rewards, values=values, student=learner)
    learner.inputs = scoring.description.identity | {"backend": layout.backend}
    if record:
        record.check_inputs(folder, learner.inputs, {part: f"the critic's {part}" for part in learner.inputs}, False)
        replace(record, settings=settings_of(config)).write(folder)
        remove_leftovers(folder)
        learner.resume_alone()
    endpoints = [scoring.endpoint("critic_infer"), *training_endpoints(learner, scoring, serving)]
    statistics = Statistics("critic_infer", scoring, serving.log_interval_seconds)
    end_start_up()
    Server("critic", serving, token, folder, layout.data).serve(
        endpoints, statistics, lambda: learner.linger(scoring.lock.locked())
    )


def _checked(role: str, config: RewardConfig | CriticConfig) -> dict[str, ModelFiles]:
    found = inspect_roles({role: config})
    refuse(found.problems)
    return found.files


def _reward_scorer(config: RewardConfig | CriticConfig, files: ModelFiles, ranks: Ranks) -> Scorer:
    readout = Readout.of(config.model, files.attributes, files.notes)
    return Scorer(files, create_backend(reward_spec(config, files), ranks), readout)
