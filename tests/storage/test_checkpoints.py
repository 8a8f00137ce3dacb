import json
import resource
import signal
from contextlib import contextmanager

import pytest

from aligner.errors import AlignerError, UserError
from aligner.storage.checkpoints import CheckpointStore
from tests.support import backends, runs


def save(store, step, backend=None, size=0):
    with store.writing(step, {"counter": step}, size) as checkpoint:
        checkpoint.weights.mkdir()
        (checkpoint.weights / "w").write_bytes(b"weights")
        (checkpoint.resume / "o").write_bytes(b"optimizer")
        if backend:
            backend.export(checkpoint.weights)


@pytest.fixture
def store(tmp_path):
    store = CheckpointStore(tmp_path)
    for step in (1, 2, 3):
        save(store, step)
    return store


@contextmanager
def writes_fail_after(size):
    """The kernel refuses to write further, as on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [4, 4096])  # in our own write, and in safetensors'
def test_a_write_that_fails_leaves_the_last_checkpoint_intact(store, models, size):
    backend = backends.policy(models.policy)
    before = runs.snapshot(store.folder)
    with pytest.raises(AlignerError, match=r"Cannot write .*step_000004.*too large"), writes_fail_after(size):
        save(store, 4, backend)
    assert runs.snapshot(store.folder) == before


def test_space_is_checked_first(store):
    with pytest.raises(AlignerError, match=r"needs 1.0 EB, and .*B free"):
        save(store, 4, size=10**18)
    assert store.newest()[0].step == 3


@pytest.mark.parametrize("name", ["model/w", "resume/o", "manifest.json"])
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(store, caplog, name, harm):
    path = store.path(3) / name
    data = path.read_bytes()
    if harm == "delete":
        path.unlink()
    elif harm == "truncate":
        path.write_bytes(data[:-3])
    elif name == "manifest.json":
        path.write_bytes(data.replace(b'"counter": 3', b'"counter": 4'))
    else:
        path.write_bytes(data.replace(b"i", b"j", 1))
    checkpoint, damaged = store.newest()
    assert (checkpoint.step, damaged) == (2, [3])
    assert str(path) in caplog.text
    store.rewind(2, damaged)
    assert sorted(path.name for path in store.folder.iterdir()) == ["damaged_step_000003", "step_000001", "step_000002"]


def test_pruning_keeps_only_the_weights_of_the_best(store):
    store.prune(resumable=[3], weights_only=[1])
    assert (store.steps(), store.resumable_steps()) == ([1, 3], [3])
    assert (store.open(1).weights / "w").exists() and not store.open(1).resume.exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(store):
    manifest = store.path(3) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade aligner"):
        store.newest()
