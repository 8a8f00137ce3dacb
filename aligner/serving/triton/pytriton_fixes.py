"""Adds what PyTriton 0.7.0 lacks. Everything that depends on its internals is in this file."""

import atexit
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytriton.model_config import ModelConfig, Tensor
from pytriton.model_config.generator import ModelConfigGenerator
from pytriton.triton import TRITONSERVER_DIST_DIR, Triton, TritonConfig, TritonLifecyclePolicy, TritonSecurityConfig
from pytriton.utils.distribution import get_stub_path

from aligner.errors import UserError
from aligner.serving.access import REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE
from aligner.serving.triton.requirements import numpy_for_triton
from aligner.serving.triton.scratch import TritonScratch
from aligner.serving.triton.watchdog import TritonLaunch

# PyTriton's proxy writes an empty tensor of texts without the length that it starts with, which fails every request
# that was merged with it. This code is appended to the proxy's copy of data.py.
_EMPTY_TENSOR_FIX = """

_serialize_texts = _serialize_byte_tensor
_serialize_byte_tensor = lambda tensor: _serialize_texts(tensor) or bytes(4)
"""


def libpython_dir() -> str:
    """The folder of this interpreter's libpython, which Triton's Python stub loads.

    Raises UserError if there is none. Triton itself would take 95 s to fail.
    """
    version = sysconfig.get_python_version()
    name = f"libpython{version}.so.1.0"
    library_dir = Path(sysconfig.get_config_var("LIBDIR"))
    multiarch_dir = library_dir / (sysconfig.get_config_var("MULTIARCH") or "")
    for folder in (Path(sys.base_prefix, "lib"), library_dir, multiarch_dir):
        if (folder / name).exists():
            return str(folder)
    raise UserError(
        f"PyTriton needs {name}, which {sys.executable} lacks. Install it (on Debian and Ubuntu: apt install "
        f"libpython{version}), or use a Python built with --enable-shared."
    )


class PatchedTriton(Triton):
    """A Triton that merges requests of any width, and leaves starting and stopping tritonserver to the watchdog.

    When PyTriton starts tritonserver, a signal to the whole job stops it, although a critic must first serve the
    actor's last save. PyTriton also takes up to 31 s to stop it, and leaves files behind when it is killed.
    """

    def __init__(self, scratch: TritonScratch) -> None:
        self._scratch = scratch
        # PyTriton's tensor store takes two more processes for each model, and segments of /dev/shm that never shrink
        # and outlive a kill. Without it, tensors travel over the proxy's socket.
        os.environ["PYTRITON_NO_TENSORSTORE"] = "1"
        super().__init__(
            config=TritonConfig(allow_grpc=False, allow_metrics=False),
            security_config=TritonSecurityConfig(restricted_endpoints=[]),  # the front end checks the token
            workspace=scratch.path / "w",
            # With a local model store the models load side by side, and the socket opens only once they have loaded.
            triton_lifecycle_policy=TritonLifecyclePolicy(launch_triton_on_startup=False, local_model_store=True),
        )
        atexit.unregister(self.stop)

    def bind_ragged(
        self,
        name: str,
        parameters: dict[str, str],
        infer_func: Callable[..., object],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        config: ModelConfig,
    ) -> None:
        """Like `bind`, but requests of different widths are merged, and `parameters` go into the model's config."""
        original_get_config = ModelConfigGenerator.get_config

        def get_config(generator: ModelConfigGenerator) -> dict[str, Any]:
            generated = original_get_config(generator)
            if generated["max_batch_size"]:
                for tensor in generated["input"]:
                    tensor["allow_ragged_batch"] = True
            generated["parameters"] |= {key: {"string_value": value} for key, value in parameters.items()}
            return generated

        ModelConfigGenerator.get_config = get_config
        try:
            # Without `strict`, an output that cannot be cast hangs the model.
            self.bind(name, infer_func=infer_func, inputs=inputs, outputs=outputs, config=config, strict=True)
        finally:
            ModelConfigGenerator.get_config = original_get_config
        with (self._workspace.model_store_path / name / "1" / "data.py").open("a") as proxy:
            proxy.write(_EMPTY_TENSOR_FIX)

    def prepare_launch(self) -> TritonLaunch:
        """Do all that PyTriton does before it starts tritonserver."""
        self._initialize_server()
        self._triton_server_config["http_address"] = f"unix:{self._scratch.triton_socket}"
        environment = self._triton_server._get_env()
        environment["LD_LIBRARY_PATH"] = f"{libpython_dir()}:{environment['LD_LIBRARY_PATH']}"
        environment["OPENBLAS_NUM_THREADS"] = "1"
        environment["TMPDIR"] = str(self._scratch.path)
        for variable in (TOKEN_VARIABLE, REWARD_TOKEN_VARIABLE):
            environment.pop(variable, None)
        command = [str(self._triton_server._server_path), *self._triton_server_config.to_args_list()]
        return TritonLaunch(command, environment)

    def connect_callables(self) -> bool:
        """Start passing requests to the callables. Returns False if a stub did not answer."""
        try:
            self._model_manager.setup_models()
        except (OSError, ValueError):  # it has a second to answer
            return False
        return True

    def _shm_prefix(self) -> str:
        return self._scratch.shared_memory_prefix

    def _prepare_triton_inference_server(self) -> Path:
        """Link to Triton's programs. PyTriton would copy their 22 MB to the temporary folder."""
        backend_dir = self._workspace.path / "backends" / "python"
        backend_dir.mkdir(parents=True)
        stub = get_stub_path(sysconfig.get_python_version())
        files = {path.name: path for path in (TRITONSERVER_DIST_DIR / "backends" / "python").iterdir()}
        for name, path in (files | {stub.name: stub}).items():
            (backend_dir / name).symlink_to(path)
        if folder := numpy_for_triton():  # the stub ignores PYTHONPATH, and imports this module before any other
            module = backend_dir / "triton_python_backend_utils.py"
            source = module.read_text()
            module.unlink()
            module.write_text(f"import sys\nsys.path.insert(0, {str(folder)!r})\n{source}")
        self._triton_server_config["backend_directory"] = str(backend_dir.parent)
        return TRITONSERVER_DIST_DIR
