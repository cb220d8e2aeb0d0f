"""Frees the batch size and the length that a loaded model declares, where it does not need them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import jax
from flax import nnx

from interop._ports import BATCH, structs
from interop.describe import Subject
from interop.model import Model

Built = TypeVar("Built")


def build_with_free_axes(
    subject: Subject, build: Callable[[Subject], Built], *, as_keras: bool
) -> tuple[Subject, Built]:
    """The subject with the freest inputs that `build` takes, and what it made of that."""
    if isinstance(subject.module, Model):
        if not subject.has_option("stateful"):
            subject = _freed(subject, range(len(subject.ports)), time=False) or subject
        if (freest := _with_free_lengths(subject, as_keras)) is not subject:
            # JAX knows the size of `x[:, -3:]`. Keras does not, and cannot build a Dense on it.
            with suppress(TypeError, ValueError):
                return freest, build(freest)
    return subject, build(subject)


def _with_free_lengths(subject: Subject, as_keras: bool) -> Subject:
    if subject.has_option("unroll"):
        return subject
    alike: dict[tuple[int, bool], list[int]] = {}
    for position, port in enumerate(subject.ports):
        # Keras takes a vector for an input of shape (batch, 1), but not for (batch, None).
        if len(port.shape) < 2 or (as_keras and port.shape[1:] == (1,)):
            continue
        if length := port.shape[not port.time_major]:
            is_sequence = len(port.shape) > 2 or port.bound is not None
            alike.setdefault((length, is_sequence), []).append(position)
    for group in alike.values():  # Inputs of one length may have to stay equally long.
        if together := _freed(subject, group, time=True):
            subject = together
        elif len(group) > 1:
            for position in group:
                subject = _freed(subject, [position], time=True) or subject
    return subject


def _freed(subject: Subject, positions: Collection[int], *, time: bool) -> Subject | None:
    """With the time or the batch of these ports free, or None if the model cannot run so."""
    ports, steps = list(subject.ports), subject.steps
    for position in positions:
        port = ports[position]
        shape, axis = list(port.shape), int(port.time_major != time)
        if time:  # The model may read any step up to its declared length.
            steps = max(steps, shape[axis] or 0)
        shape[axis] = None
        ports[position] = replace(port, shape=tuple(shape))
    if ports == subject.ports:
        return subject
    try:
        for batch, more in ((BATCH, 0), (BATCH, 1), (BATCH - 1, 2)):
            arrays = structs(ports, batch, steps + more)
            jax.eval_shape(subject.pure, nnx.state(subject.module), *arrays)
    except (TypeError, ValueError):
        return None
    return replace(subject, ports=ports, steps=steps)
