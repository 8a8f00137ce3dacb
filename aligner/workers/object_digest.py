"""Identifies a Python object by its code and the values that it uses, alike in every process.

A pickle cannot serve: it holds the file names of a notebook's cells, random ids of classes, and sets in any order.
"""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from aligner.workers.user_code import is_library_file

_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, range)
_CLASS_INTERNALS = ("__dict__", "__weakref__", "__module__", "__doc__", "_abc_impl", "__slotnames__")


def object_digest(value: object) -> str:
    return _digest(value, path=())[:16]


def _digest(value: object, path: tuple[int, ...]) -> str:
    """`path` holds the ids of the objects that lead to this one."""
    if type(value) in _PLAIN_TYPES:
        return hashlib.sha256(ascii(value).encode()).hexdigest()
    if id(value) in path:
        return f"cycle {path.index(id(value))}"
    parts = [_digest(part, (*path, id(value))) for part in _parts(value)]
    if isinstance(value, set | frozenset):
        parts.sort()
    return hashlib.sha256(" ".join([type(value).__name__, *parts]).encode()).hexdigest()


def _parts(value: Any) -> list[object]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType | type) and _is_from_library(value):
        return [value.__module__, value.__qualname__, *_closure(value), getattr(value, "__wrapped__", None)]
    if isinstance(value, FunctionType):
        used = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value), used]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, type):
        return [value.__bases__, {name: own for name, own in vars(value).items() if name not in _CLASS_INTERNALS}]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]  # a static method, or a function with a cache
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    with suppress(Exception):  # an array or a tensor, whose pickle holds an address
        if (array := value.detach().numpy() if hasattr(value, "detach") else value.__array__()).dtype != object:
            return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    with suppress(Exception):  # otherwise the type stands for the object
        registered = copyreg.dispatch_table.get(type(value))
        reduced = registered(value) if registered else value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]
    return []


def _is_from_library(value: FunctionType | type) -> bool:
    if isinstance(value, FunctionType):  # a decorator's wrapper takes the module of the function that it wraps
        file = value.__globals__.get("__file__")
        return file is not None and is_library_file(Path(file).resolve())
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return value.__module__ != "__main__" and (file is None or is_library_file(Path(file).resolve()))


def _closure(value: object) -> list[object]:
    contents = []
    for cell in getattr(value, "__closure__", None) or () if isinstance(value, FunctionType) else ():
        with suppress(ValueError):  # it is empty
            contents.append(cell.cell_contents)
    return contents


def _global_names(code: CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return names
