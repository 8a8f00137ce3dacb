"""Put on PYTHONPATH, this makes the roles of a run send signals at exact points of their work.

TEST_FAULTS names a folder. Each NAME.json in it is {"role", "point", "call", "victims", "signal", "wait"}: in that
role's process, just after its call-th pass through the point, the victims get the signal, and the role waits that many
seconds. The file is renamed to NAME.fired, which is the proof that it happened. Faults fire in the order of their
names.
"""

import importlib.abc
import importlib.util
import json
import os
import sys
import time
from pathlib import Path

POINTS = {
    "generate": ("aligner.generation.stopping", "StopRule", "finish_reason"),
    "score": ("aligner.serving.served_model", "ServedModel", "__call__"),
    "train": ("aligner.backends.hf.optimizer", "NamedOptimizer", "step"),
    "save": ("aligner.backends.hf.backend", "HFBackend", "export"),
    "saved": ("aligner.actor.save_restore", "ActorCheckpointer", "_write"),
    "logged": ("aligner.storage.metrics_writer", "MetricsWriter", "add"),
}
ROLES = {"serve-reward": "reward", "serve-critic": "critic", "serve-generator": "generator", "train-actor": "actor"}


def targets(victims):
    import psutil

    def words(process):
        try:
            return process.cmdline()
        except psutil.Error:  # the last fault's victim
            return []

    supervisor = psutil.Process().parent()
    if victims == "everything":
        found = [supervisor, *supervisor.children(recursive=True)]
    else:
        found = [p for p in supervisor.children() if any(ROLES.get(word) in victims for word in words(p))]
    return sorted(found, key=lambda process: process.pid == os.getpid())


def passed(folder, role, point, calls):
    for path in sorted(folder.glob("*.json"))[:1]:
        try:
            fault = json.loads(path.read_text())
        except FileNotFoundError:
            return
        if (fault["role"], fault["point"]) == (role, point):
            calls[path] = calls.get(path, 0) + 1
            if calls[path] == fault["call"]:
                deadline = time.monotonic() + 30  # the last fault's victim may not have been restarted yet
                while not (processes := targets(fault["victims"])) and time.monotonic() < deadline:
                    time.sleep(0.05)
                if processes:
                    path.rename(path.with_suffix(".fired"))
                for process in processes:
                    try:
                        os.kill(process.pid, fault["signal"])
                    except ProcessLookupError:
                        continue
                time.sleep(fault["wait"])


class Finder(importlib.abc.MetaPathFinder):
    def __init__(self, folder, role):
        self.folder = folder
        self.role = role
        self.calls = {}

    def find_spec(self, name, path, target=None):
        points = [(point, owner, method) for point, (module, owner, method) in POINTS.items() if module == name]
        if not points:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            for point, owner, method in points:
                setattr(getattr(module, owner), method, self.wrap(getattr(getattr(module, owner), method), point))

        spec.loader.exec_module = execute_and_wrap
        return spec

    def wrap(self, function, point):
        def wrapped(*arguments, **options):
            result = function(*arguments, **options)
            passed(self.folder, self.role, point, self.calls)
            return result

        return wrapped


if "TEST_FAULTS" in os.environ and "RANK" not in os.environ and (commands := set(ROLES) & set(sys.orig_argv)):
    sys.meta_path.insert(0, Finder(Path(os.environ["TEST_FAULTS"]), ROLES[commands.pop()]))
