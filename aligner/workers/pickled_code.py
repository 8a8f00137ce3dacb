"""Stores a function or a class as a file that `file.py:name` can name, so that it runs as any other of the user's."""

import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from aligner.errors import UserError, first_line
from aligner.files import atomic_write, write_text
from aligner.workers.object_digest import object_digest

_LOADER = """\
# Written by aligner for an object that was given from Python. The object's digest is {digest}.
from aligner.workers.pickled_code import load_code

{name} = load_code(__file__)
"""


def store_code(code: Any, key: str, folder: Path) -> str:
    """Returns the address. The file's text changes with the code, so a resume notices that as it does an edit."""
    name = code_name(code)
    try:
        pickled = _pickled(code)
        digest = object_digest(code)
    except Exception as error:  # pickling raises whatever the object's own methods do
        raise UserError(
            f"{key}: {name} cannot be sent to another process ({first_line(error)}). Open files, locks and "
            "connections inside it, or put it in a file and give file.py:name."
        ) from None
    file = folder / digest / f"{name}.py"
    with atomic_write(file.with_suffix(".pickle")) as draft:
        draft.write_bytes(pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], pickled)))
    write_text(file, _LOADER.format(digest=digest, name=name))
    return f"{file}:{name}"


def code_name(code: Any) -> str:
    name = getattr(code, "__name__", None) or getattr(getattr(code, "func", None), "__name__", type(code).__name__)
    return name if name.isidentifier() else "function"


def load_code(loader_file: str) -> Any:
    search_path, pickled = pickle.loads(Path(loader_file).with_suffix(".pickle").read_bytes())
    sys.path += [entry for entry in search_path if entry not in sys.path]
    return pickle.loads(pickled)


def _pickled(code: Any) -> bytes:
    """cloudpickle takes code by value only from `__main__`. Other modules may be just as impossible to import."""
    import cloudpickle

    module = sys.modules.get(getattr(code, "__module__", None) or "")
    if module is None or not getattr(module, "__file__", None) or PathFinder.find_spec(module.__name__.split(".")[0]):
        return cloudpickle.dumps(code)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(code)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
