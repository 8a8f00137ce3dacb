"""Installs the bundle that holds this file into a new environment, with no network. Run it with the image's Python.

The environment sees the image's packages, and changes none of them.
"""

import argparse
import json
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent


def check_bundle() -> None:
    if not (BUNDLE / "bundle.json").exists():
        sys.exit(f"error: {BUNDLE} is not a whole bundle. Make one with bundle.py, and run the install.py in it.")
    contents = json.loads((BUNDLE / "bundle.json").read_text())
    for name, size in contents["wheels"].items():
        if not (BUNDLE / name).exists() or (BUNDLE / name).stat().st_size != size:
            sys.exit(f"error: {BUNDLE / name} is missing or cut off. Copy the bundle again.")
    found = {package.name.lower(): package.version for package in reversed(list(metadata.distributions()))}
    found["python"] = sysconfig.get_python_version()
    for name, version in contents["image"].items():
        if found.get(name) != version:
            sys.exit(
                f"error: the bundle is for an image with {name} {version}, and {sys.executable} has "
                f"{found.get(name, 'none')}. Use that image's Python, or make a bundle in this one."
            )


def pip_install(wheels: Path, target: Path, *options: object) -> None:
    command = [sys.executable, "-m", "pip", "--python", target / "bin/python", "install", "--quiet", "--no-index"]
    command += ["--no-deps", "--ignore-installed", *options, *sorted(wheels.glob("*.whl"))]
    if subprocess.run(list(map(str, command))).returncode:
        sys.exit(f"error: pip failed, for the reason above. Delete {target} before you try again.")


def install(target: Path) -> None:
    venv.create(target, symlinks=True)
    pip_install(BUNDLE / "wheels", target)
    if (BUNDLE / "triton-numpy").exists():
        pip_install(BUNDLE / "triton-numpy", target, "--target", target / "triton-numpy")
    # --system-site-packages would not do, as an image's Python is often in a virtual environment itself.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "zz_image.pth").write_text("".join(lines))
    # Without a pip of its own, an activated environment would use the image's, and install into the image.
    (target / "bin/pip").write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    (target / "bin/pip").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a folder that does not exist yet")
    target = parser.parse_args().environment.resolve()
    if target.exists():
        sys.exit(f"error: {target} exists. Delete it, or give another folder.")
    check_bundle()
    try:
        install(target)
    except OSError as error:
        sys.exit(f"error: cannot write {target} ({error.strerror}). Give another folder.")
    print(f"Installed. Test it with: {target / 'bin/aligner'} selftest")


if __name__ == "__main__":
    main()
