"""The devices that JAX sees."""

from contextlib import suppress
from typing import Any

import jax

from fedloom.engines.device import Device, require_present


def find_device(wanted: Device | None) -> tuple[Device, Any]:
    """The device that is asked for, or else JAX's own choice, with JAX's handle for it."""
    present: dict[Device, Any] = {}
    for kind in ("cpu", "gpu", "tpu"):
        with suppress(RuntimeError):
            handles = jax.local_devices(backend=kind)
            present |= {Device(kind, number): handle for number, handle in enumerate(handles)}
    if wanted is None:
        (usual,) = jax.device_put(0).devices()
        wanted = next(
            (device for device, handle in present.items() if handle == usual), Device(usual.platform)
        )
        return wanted, usual
    mend = 'For an NVIDIA GPU, install JAX with its CUDA support: pip install "jax[cuda13]".'
    require_present(wanted, list(present), "JAX", mend)
    return wanted, present[wanted]
