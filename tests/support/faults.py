"""Runs `aligner run` with faults planned at exact points. See saboteur/sitecustomize.py."""

import json
import signal

from tests.support.processes import ALIGNER, ROOT, Child, wait_until


def fault(role, point, call, victims=None, number=signal.SIGKILL, wait=0):
    return {"role": role, "point": point, "call": call, "victims": victims or [role], "signal": number, "wait": wait}


def run_with_faults(folder, settings, faults):
    """The same command again and again, until it ends by itself. Returns each launch's exit code and output."""
    plans = folder / "faults"
    plans.mkdir(parents=True)
    for i, planned in enumerate(faults):
        (plans / f"{i:03d}.json").write_text(json.dumps(planned))
    env = {"PYTHONPATH": f"{ROOT}/tests/support/saboteur:{ROOT}", "TEST_FAULTS": str(plans)}
    launches = []
    while len(launches) <= len(faults) and (not launches or launches[-1][0] in (75, -signal.SIGKILL)):
        with Child([*ALIGNER, "run", *settings], folder / f"launch{len(launches)}.log", env) as launch:
            launches.append((launch.wait(900), launch.output))
            wait_until(lambda: not launch.family(), 10, "every process to end")
    assert len(list(plans.glob("*.fired"))) == len(faults), launches
    return launches
