"""Triton's processes are frozen and killed. The server notices, and nothing is left behind."""

import errno
import shutil
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from aligner.serving.protocol import token_inputs
from aligner.serving.triton import scratch as scratch_module
from aligner.serving.triton.scratch import TritonScratch, clean_up_after_dead_servers, new_scratch
from tests.support.mounts import with_tmpfs
from tests.support.processes import ALIGNER, Server, wait_until

STALL = "trainer.stall_seconds=2"
WATCHDOG = "triton.watchdog"
TRITON = "bin/tritonserver"
STUB = "critic_infer_0_0"  # other stubs only read a model's config, and end at once
full = pytest.mark.full


@pytest.fixture(autouse=True)
def tmp_dir(monkeypatch):
    """A TMPDIR that is short enough for Triton's sockets, and in which no other test's server cleans up."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def values(server):
    return server.connection.infer("critic_infer", token_inputs([np.array([1, 8])]), 120)["values"].tolist()


def scratch_of(server):
    return Path(server.member(WATCHDOG).cmdline()[-1])


def assert_nothing_is_left(server, scratch):
    wait_until(lambda: not server.family(), 60, "its processes to end")
    assert not scratch.exists() and not list(Path("/dev/shm").glob(f"{scratch.name}*"))


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_a_long_wait_and_a_suspension_are_not_silence_but_a_frozen_stub_is(start_critic):
    server = start_critic(STALL).ready()
    scratch = scratch_of(server)
    expected = values(server)
    family = server.family()
    with ThreadPoolExecutor() as pool:
        # While the critic alone is stopped, as by Ctrl-Z, Triton waits for it as it does for a long request.
        server.process.send_signal(signal.SIGSTOP)
        waiting = [pool.submit(values, server) for _ in range(3)]
        time.sleep(0.5)  # after a second, Triton checks its stub, and a suspension in that check can fail the request
        signal_all(family, signal.SIGSTOP)
        time.sleep(3)
        assert not any(request.done() for request in waiting)
        signal_all(family, signal.SIGCONT)
        for request in waiting:
            np.testing.assert_allclose(request.result(), expected, atol=1e-5)
    time.sleep(3)
    assert values(server) == expected

    stub = server.member(STUB)
    stub.suspend()
    assert server.wait(60) == 1
    assert f"process {stub.pid} gave no sign of life for 2 s" in server.output
    assert_nothing_is_left(server, scratch)


@full
def test_a_reward_server_notices_a_frozen_triton_too(models, tmp_path):
    with Server("reward", tmp_path, f"rm_model_file={models.reward}", STALL) as server:
        server.ready().member(TRITON).suspend()
        assert server.wait(60) == 1 and "gave no sign of life" in server.output


@full
def test_requests_that_outlast_the_stall_are_not_silence(start_critic):
    """The second request waits in Triton's queue."""
    server = start_critic(STALL, "trainer.ppo.max_queue_delay_microseconds=6000000").ready()
    inputs = token_inputs([np.arange(64) % 16] * 3000)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.connection.infer, "critic_infer", inputs, 600)
        assert values(server) and len(long.result()["values"]) == 3000
    assert server.process.poll() is None


@full
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("victim", [WATCHDOG, TRITON, STUB])
@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_the_server_exits_when_one_of_tritons_processes_freezes_or_dies(start_critic, moment, victim, number):
    server = start_critic(STALL)
    if moment == "serving":
        values(server.ready())
    process = wait_until(lambda: server.member(victim))
    scratch = scratch_of(server)
    process.send_signal(number)
    assert server.wait(60) == 1 and "Triton died" in server.output and "Traceback" not in server.output
    assert_nothing_is_left(server, scratch)


@full
@pytest.mark.parametrize("frozen", [[], [WATCHDOG, TRITON, STUB]])
def test_a_killed_server_leaves_nothing_even_if_triton_is_frozen(start_critic, frozen):
    server = start_critic().ready()
    scratch = scratch_of(server)
    signal_all([server.member(word) for word in frozen], signal.SIGSTOP)
    server.process.kill()
    assert_nothing_is_left(server, scratch)


@full
def test_the_server_exits_when_its_folder_is_deleted(start_critic):
    server = start_critic().ready()
    values(server)
    scratch = scratch_of(server)
    shutil.rmtree(scratch)
    assert server.wait(60) == 1 and f"{scratch} is gone" in server.output
    assert_nothing_is_left(server, scratch)


@pytest.mark.full
def test_the_next_start_cleans_up_after_a_server_that_was_killed_with_its_watchdog(start_critic):
    """It is killed as it starts, when its shared memory still has a name. Frozen stubs cannot end by themselves."""
    killed = start_critic()
    wait_until(lambda: killed.member(STUB))
    scratch = scratch_of(killed)
    signal_all(killed.family(), signal.SIGSTOP)
    signal_all([killed.member(WATCHDOG), killed.process], signal.SIGKILL)
    killed.wait()
    assert scratch.exists() and killed.member(STUB)

    restarted = start_critic(port=killed.port).ready()
    assert_nothing_is_left(killed, scratch)
    assert values(restarted)
    scratch = scratch_of(restarted)
    assert not list(Path("/dev/shm").glob(f"{scratch.name}*"))
    restarted.process.kill()
    assert_nothing_is_left(restarted, scratch)


def test_the_clean_up_spares_live_servers_and_other_folders(tmp_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_dir))
    monkeypatch.setattr(scratch_module, "SHARED_MEMORY_DIR", tmp_path)
    dead, other = (TritonScratch(tmp_dir / name) for name in ("aligner-dead", "aligner-notes"))
    dead.path.mkdir()
    other.path.mkdir()
    dead.lock_file.touch()
    with new_scratch() as live:
        for scratch in (dead, live):
            (tmp_path / f"{scratch.shared_memory_prefix}1").touch()
        clean_up_after_dead_servers()
        assert set(tmp_dir.iterdir()) == {live.path, other.path}
        assert [path.name for path in tmp_path.iterdir()] == [f"{live.shared_memory_prefix}1"]


def test_a_failure_to_set_triton_up_leaves_no_folder(tmp_dir, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_dir))
    with pytest.raises(OSError, match="full"), new_scratch() as scratch:
        assert scratch.path.parent == tmp_dir
        raise OSError(errno.ENOSPC, "full")
    assert not list(tmp_dir.iterdir())


def test_a_full_temporary_folder_delays_the_start_and_does_not_stop_the_serving(start_critic, tmp_dir):
    command = with_tmpfs(tmp_dir, "1m", [*ALIGNER, "serve-critic"])
    # One page is left, so that Python takes the folder for usable.
    command[4] = command[4].replace("&& exec", '&& head -c 1020K /dev/zero > "$0/filler" && exec')
    server = start_critic(command=command)
    wait_until(lambda: "The temporary folder is full" in server.output or server.process.poll() is not None)
    filler = Path(f"/proc/{server.process.pid}/root{tmp_dir}/filler")
    filler.unlink()
    expected = values(server.ready())
    assert len(list(filler.parent.glob("aligner-*"))) == 1
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(2**21))
    assert values(server) == expected
    assert server.connection.infer("critic_infer", token_inputs([np.array([1, 8])], 2**20), 120)["values"].any()
