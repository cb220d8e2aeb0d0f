"""Turns a cell into a generator of tokens: greedy, sampled or by beam search."""

from jaxrnn.decoding._beam_search import beam_search
from jaxrnn.decoding._decode import decode
from jaxrnn.decoding._decoder import Decoded
from jaxrnn.decoding._sampler import Sampler

__all__ = ["Decoded", "Sampler", "beam_search", "decode"]
