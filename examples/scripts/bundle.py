"""Makes a folder from which aligner installs with no network, beside the torch of a cluster's image.

Run it with the image's Python, on a machine with a network: python examples/scripts/bundle.py FOLDER
docs/slurm.md has the steps.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The image's other packages are built against these, so the bundle never holds another version of them.
KEPT = ("torch", "transformers", "numpy")
EXTRAS = ("math", "megatron", "wandb")


def pip(*arguments: object) -> str:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"error: pip {arguments[0]} failed, for the reason above. The bundle is not complete.")
    return result.stdout


def image_versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in reversed(list(metadata.distributions()))}
    if "torch" not in installed:
        sys.exit(f"error: {sys.executable} has no torch. Run this with the Python of the image that you will train in.")
    return {name: installed[name] for name in KEPT if name in installed}


def requirements(extras: Sequence[str], wheels: Path, has_numpy_2: bool) -> list[str]:
    """aligner's requirements. PyTriton goes into `wheels` and is replaced by its own, but for that of numpy 1."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]
    (pytriton,) = (line for line in lines if line.startswith("nvidia-pytriton"))
    lines.remove(pytriton)
    (package,) = resolve("--no-deps", "--ignore-installed", pytriton)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, f"{package['name']}=={package['version']}")
    lines += [line for line in package["requires_dist"] if "extra ==" not in line and not line.startswith("numpy")]
    if has_numpy_2:  # pyarrow's upper bound is only for numpy 1
        lines = [line.partition(",<")[0] if line.startswith("pyarrow") else line for line in lines]
    return lines


def resolve(*arguments: object) -> list[dict]:
    """The metadata of each package that pip would install."""
    report = pip("install", "--dry-run", "--break-system-packages", "--report", "-", *arguments)
    return [package["metadata"] for package in json.loads(report)["install"]]


def make_bundle(folder: Path, extras: Sequence[str]) -> None:
    kept = image_versions()
    has_numpy_2 = not kept.get("numpy", "1").startswith("1")
    wheels = folder / "wheels"
    wheels.mkdir(parents=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        print(*(f"{name}=={version}" for name, version in kept.items()), sep="\n", file=pins, flush=True)
        numpy = [] if has_numpy_2 else ["numpy<2"]
        missing = resolve("--constraint", pins.name, *requirements(extras, wheels, has_numpy_2), *numpy)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, ROOT, *(f"{each['name']}=={each['version']}" for each in missing))
    if has_numpy_2:
        pip("wheel", "--no-deps", "--wheel-dir", folder / "triton-numpy", "numpy<2")
    (folder / "image.json").write_text(json.dumps({"python": "{}.{}".format(*sys.version_info), **kept}))
    shutil.copy(Path(__file__).with_name("install_bundle.py"), folder / "install.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the bundle; it must not exist yet")
    parser.add_argument("--extras", nargs="*", choices=EXTRAS, default=["megatron"], help="default: megatron")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        sys.exit(f"error: {arguments.folder} exists. Delete it, or give another folder.")
    make_bundle(arguments.folder, arguments.extras)
    size = sum(path.stat().st_size for path in arguments.folder.rglob("*.whl"))
    print(f"Wrote {size / 2**20:.0f} MiB. In the image, run: python {arguments.folder / 'install.py'} ENVIRONMENT")


if __name__ == "__main__":
    main()
