"""Each peer runs in a virtual environment of its own, made on first use, with no way to call out."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HOME = Path(os.environ.get("FEDLOOM_PEERS", Path(__file__).parent / ".peers"))
PIP, UV = ["-m", "pip", "install", "-q"], ["-m", "uv", "pip", "install", "-q"]
TORCH = [*PIP, "torch==2.13.0"]
INSTALLS = {
    "albumentations": [[*PIP, "albumentations==2.0.8"]],
    "fedjax": [[*PIP, "fedjax==0.0.17", "jax==0.10.2", "tensorflow-cpu"]],
    "flower": [TORCH, [*PIP, "flwr[simulation]==1.42.*"]],
    "pfl": [TORCH, [*PIP, "pfl==0.6.*"]],
    # TFF pins a jaxlib that is no longer published, and only uv can override a pin.
    "tff": [[*PIP, "uv"], [*UV, "--override", "overrides.txt", "tensorflow-federated==0.87.0"]],
}
TFF_OVERRIDES = "jax==0.4.18\njaxlib==0.4.18\n"
SILENCE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
UNSHARE = ["unshare", "-n", "-p", "-f", "--mount-proc", "--kill-child"]


def python_of(name):
    """The interpreter of a peer's environment."""
    folder = (HOME / name).resolve()
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (folder / "ready").exists():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        (folder / "overrides.txt").write_text(TFF_OVERRIDES, encoding="utf-8")
        for arguments in INSTALLS[name]:
            subprocess.run([python, *arguments], cwd=folder, check=True)
        (folder / "ready").touch()
    return python


def run_offline(command):
    """Run a command with telemetry off and, where the system allows it, loopback as its only network.

    Returns the `CompletedProcess`, with its output as text.
    """
    command = [str(part) for part in command]
    if _can_isolate():
        command = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh", *command]
    else:
        print(
            "Telemetry is off, but the network is not isolated: that needs Linux and root.", file=sys.stderr
        )
    done = subprocess.run(
        command, env=os.environ | SILENCE, capture_output=True, encoding="utf-8", check=False
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return done


def _can_isolate():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode == 0
