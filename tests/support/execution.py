"""Overrides of the execution plan, and records of the plans and compilations of calls."""

import contextlib
import contextvars
import dataclasses
import logging

import jax
import pytest

from jaxtls._backend.config import get_default_config
from jaxtls._execution.plan import override_plan

_config_in_effect = contextvars.ContextVar("config_in_effect", default=None)


@contextlib.contextmanager
def override_config(base=None, /, **fields):
    """Use `base` with `fields` replaced. `base` defaults to the config in effect."""
    config = dataclasses.replace(base or _config_in_effect.get() or get_default_config(), **fields)
    with _config_in_effect.set(config), override_plan(config=config):
        yield config


def parametrize_kernels(*names):
    """Return a decorator that runs a test with each of these values of the `kernels` fixture."""
    parametrize = pytest.mark.parametrize("kernels", names, indirect=True)
    return lambda test: pytest.mark.usefixtures("kernels")(parametrize(test))


def override_chunk_bytes(chunk_bytes):
    """Return a context in which host arrays run in chunks of `chunk_bytes`, on two threads."""
    return override_config(chunk_bytes=chunk_bytes, thread_count=2, max_single_fit_values=0)


@contextlib.contextmanager
def record_plans():
    """Provide a list that receives each `Plan` that is logged inside the block."""
    plans, logger, handler = [], logging.getLogger("jaxtls"), logging.Handler()
    handler.emit = lambda record: plans.append(record.args[0])
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield plans
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


@contextlib.contextmanager
def record_compilations():
    """Provide a list that receives the name of each program that is compiled inside the block.

    Programs from other threads and from the persistent compilation cache are included.
    """
    names = []

    def record(event, duration, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
