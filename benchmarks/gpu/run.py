"""Test the engines on a GPU and time them, within ten minutes and with no network. See README.md beside this."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT, PEERS = HERE.parents[1], HERE.parent / "peers"
SECONDS, FOR_TESTS, FOR_A_TIMING = 560, 240, 60
TESTS = "torch_on_a_gpu", "keras_plain_loop", "keras_bfloat16", "equals_fit"
# By default a GPU's products keep ten bits, and the tests compare with float32's results.
EXACT = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "NVIDIA_TF32_OVERRIDE": "0"}
VERSIONS = """
import fedloom, jax, keras, torch
print(*(f"{each.__name__} {each.__version__}," for each in (fedloom, jax, keras, torch)), end=" ")
print(f"JAX on {jax.devices()[0].device_kind}, and {torch.cuda.device_count()} GPUs for torch")
print("RESULT", int(torch.cuda.is_available() and jax.default_backend() == "gpu"))
"""


class Steps:
    """Runs Python, and keeps what it prints. No step outlasts the deadline."""

    def __init__(self, out, libraries):
        self.out, self.failed, self._deadline = out, [], time.monotonic() + SECONDS
        paths = os.pathsep.join(map(str, [libraries, ROOT / "src", HERE.parent]))
        self._env = os.environ | {"PYTHONPATH": paths, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def run(self, name, arguments, seconds=FOR_A_TIMING, env=None):
        """Its lines of output, or None if it failed or ran out of time."""
        log, command = self.out / f"{name}.log", [sys.executable, *map(str, arguments)]
        with log.open("wb") as file:
            process = psutil.Popen(command, cwd=ROOT, env=self._env | (env or {}), stdout=file, stderr=file)
            try:
                process.wait(max(0, min(seconds, self._deadline - time.monotonic())))
            except psutil.TimeoutExpired:
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                file.write(b"\nOut of time.\n")
        if process.wait() == 0:
            return log.read_text("utf-8", "replace").splitlines()
        self.failed.append(name)
        return None


def result_in(lines):
    return lines and json.loads(
        next(line for line in lines if line.startswith("RESULT")).removeprefix("RESULT")
    )


def time_workloads(steps, workloads, device, has_pfl):
    """Every float32 figure comes first, in case time runs out."""
    ours = {name: [PEERS / "on_fedloom.py", name, "--device", device] for name in ("torch", "jax")}
    plain = (
        {"loop": [PEERS / "on_loop.py", device]} | ({"pfl": [PEERS / "on_pfl.py"]} if has_pfl else {}) | ours
    )
    found = {workload: {} for workload in workloads}
    for contenders in plain, {f"{name}-bfloat16": [*each, "--bfloat16"] for name, each in ours.items()}:
        for workload, times in found.items():
            for name, (script, *options) in contenders.items():
                if result := result_in(steps.run(f"{workload}-{name}", [script, workload, *options])):
                    times[name] = result
                    peer = times.get("pfl") or times.get("loop")
                    ratio = f"{peer['ms'] / result['ms']:.2f}x" if peer else ""
                    print(f"{workload:<8}{name:<16}{result['ms']:>9,.1f} ms a round {ratio:>7}", flush=True)
    (steps.out / "times.json").write_text(json.dumps(found, indent=1), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "resnet"])
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-results"), help="a folder for the logs and times"
    )
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu rehearses the command")
    given = parser.parse_args()
    if given.device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as libraries:
        steps = Steps(given.out.resolve(), libraries)
        if wheels := sorted(HERE.glob("wheels/*.whl")):
            steps.run(
                "install", ["-m", "pip", "install", "--no-index", "--no-deps", "--target", libraries, *wheels]
            )
        if not (lines := steps.run("versions", ["-c", VERSIONS])):
            sys.exit(
                f"A library is missing. See {steps.out / 'versions.log'}, and the README beside this script."
            )
        print(next(line for line in lines if line.startswith("fedloom ")), flush=True)
        if given.device == "gpu" and not result_in(lines):
            sys.exit("JAX and torch must both see a GPU. Install their builds for CUDA.")
        workers = str(min(6, os.cpu_count()))
        files = [f"tests/training/test_{name}.py" for name in TESTS]
        tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", workers, *files]
        lines = steps.run("tests", tests, FOR_TESTS, EXACT | {"FEDLOOM_TEST_DEVICE": given.device})
        print("Tests:", lines[-1] if lines else "FAILED", flush=True)
        sys.path.append(libraries)
        has_pfl = find_spec("pfl") is not None
        time_workloads(steps, given.workloads, given.device, has_pfl)
    if steps.failed:
        sys.exit(
            f"These failed or ran out of time: {', '.join(steps.failed)}. Their logs are in {steps.out}."
        )


if __name__ == "__main__":
    main()
