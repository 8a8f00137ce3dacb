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
EXTRAS = ("math", "wandb")
DRY_RUN = ("install", "--dry-run", "--break-system-packages")


def run_pip(*arguments: object, quiet: bool = False) -> subprocess.CompletedProcess[str]:
    """With -I, pip does not count packages in the user's home or on PYTHONPATH as part of the image."""
    command = [sys.executable, "-I", "-m", "pip", "--quiet", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL if quiet else None, text=True)


def pip(*arguments: object) -> str:
    result = run_pip(*arguments)
    if result.returncode:
        sys.exit(f"error: pip {arguments[0]} failed, for the reason above. No bundle was written.")
    return result.stdout


def image_versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in reversed(list(metadata.distributions()))}
    if "torch" not in installed:
        sys.exit(f"error: {sys.executable} has no torch. Run this with the Python of the image that you will train in.")
    return {name: installed[name] for name in KEPT if name in installed}


def project_requirements(extras: Sequence[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]


def check_image(kept: dict[str, str], lines: list[str]) -> None:
    for name, version in kept.items():
        for line in lines:
            is_about_it = line.startswith((f"{name}<", f"{name}>"))
            if is_about_it and run_pip(*DRY_RUN, "--no-index", "--no-deps", line, quiet=True).returncode:
                sys.exit(f"error: the image has {name} {version}, and aligner needs {line}. Use another image.")


def without_pytriton(lines: list[str], wheels: Path, has_numpy_2: bool) -> list[str]:
    """PyTriton goes into `wheels`, and is replaced by its own requirements, but for that of numpy 1."""
    (pytriton,) = (line for line in lines if line.startswith("nvidia-pytriton"))
    lines = [line for line in lines if line != pytriton]
    (package,) = resolve("--no-deps", "--ignore-installed", pytriton)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, f"{package['name']}=={package['version']}")
    lines += [line for line in package["requires_dist"] if "extra ==" not in line and not line.startswith("numpy")]
    if has_numpy_2:  # pyarrow's upper bound is only for numpy 1
        lines = [line.partition(",<")[0] if line.startswith("pyarrow") else line for line in lines]
    return lines


def resolve(*arguments: object) -> list[dict]:
    """The metadata of each package that pip would install."""
    report = pip(*DRY_RUN, "--report", "-", *arguments)
    return [package["metadata"] for package in json.loads(report)["install"]]


def make_bundle(folder: Path, extras: Sequence[str]) -> None:
    kept = image_versions()
    lines = project_requirements(extras)
    check_image(kept, lines)
    has_numpy_2 = not kept.get("numpy", "1").startswith("1")
    wheels = folder / "wheels"
    wheels.mkdir(parents=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        print(*(f"{name}=={version}" for name, version in kept.items()), sep="\n", file=pins, flush=True)
        numpy = [] if has_numpy_2 else ["numpy<2"]
        missing = resolve("--constraint", pins.name, *without_pytriton(lines, wheels, has_numpy_2), *numpy)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, ROOT, *(f"{each['name']}=={each['version']}" for each in missing))
    if has_numpy_2:
        pip("wheel", "--no-deps", "--wheel-dir", folder / "triton-numpy", "numpy<2")
    image = {"python": "{}.{}".format(*sys.version_info), **kept}
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*.whl"))}
    (folder / "bundle.json").write_text(json.dumps({"image": image, "wheels": sizes}, indent=1))
    shutil.copy(Path(__file__).with_name("install_bundle.py"), folder / "install.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the bundle; it must not exist yet")
    parser.add_argument("--extra", action="append", choices=EXTRAS, default=[], help="one to add to megatron")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        sys.exit(f"error: {arguments.folder} exists. Delete it, or give another folder.")
    try:
        arguments.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder.parent) as scratch:
            make_bundle(Path(scratch, "bundle"), ["megatron", *arguments.extra])
            Path(scratch, "bundle").rename(arguments.folder)
    except OSError as error:
        sys.exit(f"error: cannot write {arguments.folder} ({error.strerror}). Give another folder.")
    size = sum(path.stat().st_size for path in arguments.folder.rglob("*.whl"))
    print(f"Wrote {size / 2**20:.0f} MiB. In the image, run: python {arguments.folder / 'install.py'} ENVIRONMENT")


if __name__ == "__main__":
    main()
