"""What has to be known of a Hugging Face model. The library is never imported here."""

import sys
from typing import Any


def pretrained_parts(module: Any) -> list[Any]:
    """The models of `transformers` in it, outermost first."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [part for part in module.modules() if isinstance(part, kind)]


def is_as_loaded(module: Any) -> bool:
    """Whether it is PEFT's wrapper around a model that `from_pretrained` left in `eval()`."""
    parts = pretrained_parts(module) if hasattr(module, "peft_config") else []
    return bool(parts) and not parts[0].training


def is_causal(module: Any) -> bool:
    """Whether its output at each position is for the token that comes next."""
    parts = pretrained_parts(module)
    is_bare = bool(parts) and (parts[0] is module or hasattr(module, "peft_config"))
    return is_bare and parts[0].can_generate() and not getattr(parts[0].config, "is_encoder_decoder", False)
