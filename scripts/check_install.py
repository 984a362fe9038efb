"""Install the committed HEAD in an empty environment outside the checkout, and use it as a new user would.

It needs git and `build`; with --uv, `uv` too.
"""

import argparse
import contextlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
run_offline = runpy.run_path(str(ROOT / "benchmarks" / "environments.py"))["run_offline"]


def call(*command):
    subprocess.run(command, check=True)


def build_wheel(clone, use_uv):
    """By way of the sdist, so that both are tried. The wheel must hold the package's files and no others."""
    call(sys.executable, "-m", "build", "-qq", "--installer", "uv" if use_uv else "pip", clone)
    (wheel,) = clone.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = {path.relative_to(clone / "src").as_posix() for path in clone.glob("src/**/*") if path.is_file()}
    if packed != source:
        sys.exit(f"The wheel and src/ differ in {sorted(packed ^ source)}")
    return wheel


def lowest_versions(clone, extras):
    project = tomllib.loads((clone / "pyproject.toml").read_text("utf-8"))["project"]
    stated = project["dependencies"] + [
        r for extra in extras for r in project["optional-dependencies"][extra]
    ]
    return [requirement.replace(">=", "==", 1) for requirement in stated]


def install(clone, folder, options):
    """The new environment's interpreter."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pip = [python, "-m", "pip", "install", "--quiet"]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    has_torch = "torch" in options.extra
    call(options.python, "-m", "venv", folder, *(["--without-pip"] if options.uv and not has_torch else []))
    if has_torch:
        # As in the Makefile: first and by itself, so that nothing else picks another build of it.
        call(*pip, "--constraint", clone / "constraints.txt", "torch")
    source = f"git+{clone.as_uri()}" if options.git else build_wheel(clone, options.uv).as_uri()
    pins = lowest_versions(clone, options.extra) if options.lowest else []
    call(*(uv if options.uv else pip), f"fedloom[{','.join(options.extra)}] @ {source}", *pins)
    return python


def use(python, clone, options):
    program = re.search(r"```python\n(.*?)```", (clone / "README.md").read_text("utf-8"), re.DOTALL)[1]
    Path("readme.py").write_text(program, encoding="utf-8")
    steps = {
        "The extras": [python, clone / "scripts" / "try_extras.py", *options.extra],
        "The README's program": [python, "readme.py"],
        "The command": [python.with_name("fedloom"), "--version" if options.no_demo else "demo"],
    }
    for name, command in steps.items():
        print(f"{name}:\n{run_offline(command).stdout}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--git", action="store_true", help="install from a git URL, in place of a wheel")
    parser.add_argument("--lowest", action="store_true", help="take the lowest versions that are stated")
    parser.add_argument("--extra", action="append", default=[], help="an extra to install and try")
    parser.add_argument("--uv", action="store_true", help="install with uv, which is quicker than pip")
    parser.add_argument("--no-demo", action="store_true", help="leave out the demo, which takes a minute")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        clone = Path("clone").absolute()
        os.environ["FEDLOOM_CACHE"] = str(Path("cache").absolute())
        call("git", "clone", "--quiet", ROOT, clone)
        use(install(clone, Path("venv").absolute(), options), clone, options)
    print("The install works.")


if __name__ == "__main__":
    main()
