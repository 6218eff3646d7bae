"""The methods of `generate` that an attached model overrides."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from transformers import Cache, PreTrainedModel, StaticCache

from attnd._errors import UnsupportedModel
from attnd.transformers._call import Backend, check_cache, first_of
from attnd.transformers._mask import Mask
from attnd.transformers._override import Override
from attnd.transformers._prefixes import generate_and_publish, prefill_and_reuse
from attnd.transformers._prompts import prefill_once
from attnd.transformers._static import plan_pass


def _plan_with_masks(
    backend: Backend,
    views: dict[int, Any],
    model: PreTrainedModel,
    make: Callable[..., Any],
    config: Any,
    **inputs: Any,
) -> Any:
    """`generate` makes a static cache's masks before each pass, outside the compiled code. So that is when to plan."""
    made = make(config=views.get(id(config), config), **inputs)
    past = first_of(Cache, inputs.values())
    masks = [mask for mask in (made.values() if isinstance(made, dict) else [made]) if isinstance(mask, Mask)]
    if isinstance(past, StaticCache) and masks:
        check_cache(past)
        plan_pass(past, backend.supplies, masks)
    return made


def _refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedModel(
        "transformers' continuous batching gives its page tables only to FlashAttention, so attnd cannot run it: "
        "use generate(), or call attnd.transformers.detach(model)"
    )


def override_generate(model: PreTrainedModel, backend: Backend, views: dict[int, Any], reuse: bool) -> list[Override]:
    """`views` are the decoder's configs, by the ids of their originals."""
    return [
        Override(model, "_prefill", partial(prefill_and_reuse, backend) if reuse else prefill_once),
        *([Override(model, "generate", partial(generate_and_publish, backend))] if reuse else []),
        Override(model, "create_masks_for_generate", partial(_plan_with_masks, backend, views)),
        Override(model, "init_continuous_batching", _refuse_continuous_batching),
    ]
