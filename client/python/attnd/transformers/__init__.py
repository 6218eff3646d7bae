"""Puts a causal language model of the transformers library on attnd.

attnd.transformers.attach(model)
model.generate(...)
"""

from attnd.transformers._attach import attach, detach

__all__ = ["attach", "detach"]
