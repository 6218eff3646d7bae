#!/usr/bin/env python3
"""Compares a tiny model of every causal LM architecture in the installed transformers, with and without attnd."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from typing import Any, Literal, NamedTuple

import torch
import transformers
from tiny_models import TEXT_TOKENS, architectures, tiny_model

import attnd
import attnd.transformers

TOLERANCE = 0.01  # for each token's logits; the f16 cache rounds to 11 bits
PASSES = (9, 1, 1, 3, 1, 1)  # the tokens in each: a prefill past the sliding window, single steps, and a chunk


class Verdict(NamedTuple):
    kind: Literal["same", "refused", "wrong", "unbuilt"]
    detail: str


def logits(model: Any, padding: list[int]) -> torch.Tensor:
    """Of the real tokens, in rows with that much padding on the left."""
    mask = torch.arange(sum(PASSES)) >= torch.tensor(padding)[:, None]
    ids = torch.randint(TEXT_TOKENS.start, TEXT_TOKENS.stop, mask.shape, generator=torch.Generator().manual_seed(1))
    parts, start = [], 0
    past: dict[str, Any] = {}
    for tokens in PASSES:
        end = start + tokens
        output = model(input_ids=ids[:, start:end], attention_mask=mask[:, :end].long(), use_cache=True, **past)
        past = {name: field for name, field in output.items() if isinstance(field, transformers.Cache)}
        parts.append(output.logits[mask[:, start:end]])
        start = end
    return torch.cat(parts)


def all_logits(model: Any) -> torch.Tensor:
    return torch.cat([logits(model, [0]), logits(model, [0, 4])])


def _refusal(model: Any) -> Verdict | None:
    """A model that takes no cache cannot run in steps, but `attach` must still refuse it."""
    try:
        attnd.transformers.attach(model, pages=16, cpu_threads=1).close()
    except attnd.UnsupportedModel as error:
        return Verdict("refused", str(error))
    return None


@torch.no_grad()
def judge(model_type: str, class_name: str) -> Verdict:
    """A model that does not run even without attnd is `unbuilt`. Any error but a refusal is `wrong`."""
    try:
        model = tiny_model(model_type, class_name)
        model(input_ids=torch.tensor([TEXT_TOKENS[:2]]), attention_mask=torch.tensor([[1, 1]]))
    except Exception as error:
        return Verdict("unbuilt", repr(error))
    try:
        want = all_logits(model)
    except Exception as error:
        return _refusal(model) or Verdict("unbuilt", repr(error))
    try:
        with attnd.transformers.attach(model, pages=16, cpu_threads=1):
            got = all_logits(model)
    except attnd.UnsupportedModel as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("wrong", repr(error))
    worst = float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())
    return Verdict("same" if worst < TOLERANCE else "wrong", f"relative error {worst:.1e}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="such as llama; all by default")
    parser.add_argument(
        "--multimodal", action="store_true", help="take the multimodal architectures, and give them text"
    )
    arguments = parser.parse_args()
    known = architectures(arguments.multimodal)
    if unknown := set(arguments.model_types) - set(known):
        parser.error(f"transformers {transformers.__version__} has no such architecture: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    counts = Counter(same=0, refused=0, wrong=0, unbuilt=0)
    for model_type in arguments.model_types or known:
        verdict = judge(model_type, known[model_type])
        counts[verdict.kind] += 1
        print(f"{verdict.kind:8} {model_type:28} {verdict.detail:.240}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
