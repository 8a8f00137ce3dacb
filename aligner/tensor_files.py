"""Reads and writes safetensors files one tensor at a time, so that no process needs a whole model in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]
_MAX_FILE_BYTES = 2**30
_METADATA = {"format": "pt"}
_LENGTH_BYTES = 8  # a file starts with its header's length, and its data starts at a multiple of this


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a safetensors file. Indexing it maps only that part, and the pages are released with the result."""

    file: Path | str
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, index: object) -> Tensor:
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[index]


def open_tensors(files: Iterable[Path | str]) -> dict[str, LazyTensor]:
    stored = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                stored[name] = LazyTensor(path, name, tuple(file.get_slice(name).get_shape()))
    return stored


def write_tensors(tensors: NamedTensors, folder: Path, stem: str, file_bytes: int | None = None) -> None:
    """Write `stem`.safetensors or, if the tensors take more than `file_bytes`, numbered files and an index.

    This holds one file's tensors in memory. Where their shapes are known beforehand, use `stream_tensors`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for number, group in enumerate(_by_file(((name, t.detach().cpu()) for name, t in tensors), file_bytes), start=1):
        with as_os_error():
            save_file({name: t.contiguous() for name, t in group.items()}, _numbered(folder, stem, number), _METADATA)
        files.append({name: tensor.nbytes for name, tensor in group.items()})
        group.clear()
    _name_or_index(folder, stem, files)


def stream_tensors(
    tensors: NamedTensors, placeholders: Mapping[str, Tensor], folder: Path, stem: str, file_bytes: int | None = None
) -> None:
    """Write the same files as `write_tensors`, and hold only one tensor in memory, which safetensors cannot do.

    `placeholders` have the names, shapes and dtypes of `tensors`, in any order. They may be on the meta device.
    """
    folder.mkdir(parents=True, exist_ok=True)
    groups = list(_by_file(placeholders.items(), file_bytes))
    places: dict[str, tuple[Path, int]] = {}
    for number, group in enumerate(groups, start=1):
        path = _numbered(folder, stem, number)
        places |= {name: (path, offset) for name, offset in _write_header(path, group).items()}
    for name, tensor in tensors:
        path, offset = places.pop(name)
        assert (tensor.shape, tensor.dtype) == (placeholders[name].shape, placeholders[name].dtype), name
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(host_bytes(tensor))
    assert not places, f"no tensors came for {list(places)}"
    _name_or_index(folder, stem, [{name: tensor.nbytes for name, tensor in group.items()} for group in groups])


def host_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data  # numpy has no bf16


@contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors and tokenizers report a full disk with exceptions of their own. This turns those into OSError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SafetensorError) or "os error" in str(error):
            raise OSError(str(error)) from None
        raise


def _by_file(tensors: NamedTensors, file_bytes: int | None) -> Iterator[dict[str, Tensor]]:
    """There is always at least one file. A tensor that is over the limit gets its own."""
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > (file_bytes or _MAX_FILE_BYTES):
            yield group
            group = {}
            size = 0
        group[name] = tensor
        size += tensor.nbytes
    yield group


def _write_header(path: Path, placeholders: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns where each tensor's bytes go. The widest dtypes come first, so that every tensor is aligned."""
    header: dict[str, object] = {"__metadata__": _METADATA}
    starts = {}
    end = 0
    for name, tensor in sorted(placeholders.items(), key=lambda named: -named[1].itemsize):
        starts[name] = end
        end += tensor.nbytes
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    path.write_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    return {name: _LENGTH_BYTES + len(text) + start for name, start in starts.items()}


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """What safetensors calls it."""
    only_a_header = save({"empty": torch.empty(0, dtype=dtype)})
    return json.loads(only_a_header[_LENGTH_BYTES:])["empty"]["dtype"]


def _numbered(folder: Path, stem: str, number: int) -> Path:
    return folder / f"{stem}-{number:05d}.safetensors"


def _name_or_index(folder: Path, stem: str, files: list[dict[str, int]]) -> None:
    """`files` has the size of each numbered file's tensors, by name."""
    if len(files) == 1:
        _numbered(folder, stem, 1).rename(folder / f"{stem}.safetensors")
        return
    weight_map = {name: _numbered(folder, stem, i).name for i, sizes in enumerate(files, start=1) for name in sizes}
    index = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in files)}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))
