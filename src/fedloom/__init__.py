"""fedloom: a federated-learning simulator in plain Python."""

import lazy_loader

from fedloom.backend import prefer_jax
from fedloom.caches import offer_jax_a_cache

__version__ = "0.2.0"

prefer_jax()
offer_jax_a_cache()

# The names in __init__.pyi load on first use, so that importing fedloom loads no framework.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
