"""Identifies a user's code, so that a run notices an edit to it."""

import hashlib
from pathlib import Path

from aligner.digests import digest
from aligner.workers.import_statements import find_modules, imported_names
from aligner.workers.user_code import FunctionAddress, is_library_file


def source_digest(address: FunctionAddress) -> str:
    """Of its file, and of the user's own files that this imports. The file's folder must be on sys.path."""
    digests: dict[Path, str] = {}
    names = [address.location]

    def add(file: Path, package: str) -> None:
        digests[file] = hashlib.sha256(file.read_bytes()).hexdigest()
        names.extend(imported_names(file, package))

    if address.file:
        names.clear()
        add(address.file, package="")
    while names:
        name = names.pop()
        for module in find_modules(name):
            is_own_module = module.name == address.location  # it counts even if it is installed
            if module.file and module.file not in digests and (is_own_module or not is_library_file(module.file)):
                add(module.file, module.package)
    return digest(sorted(digests.values()))
