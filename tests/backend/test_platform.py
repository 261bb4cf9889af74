"""Selection of code by the compilation target."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._backend.config import CPU
from jaxtls._backend.platform import call_with_platform_config, select_by_platform
from tests.backend.lowering import lower_to_text

VALUES = np.arange(3, dtype=np.float32)


def apply_by_config(config, values):
    return jnp.cos(values) if config.is_accelerator else jnp.sin(values)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(call_with_platform_config, apply_by_config),
        functools.partial(select_by_platform, cpu=jnp.sin, accelerator=jnp.cos),
    ],
    ids=["call_with_platform_config", "select_by_platform"],
)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_lowering_contains_only_the_code_of_its_platform(function, platform):
    text = lower_to_text(function, VALUES, platform=platform)
    assert ("stablehlo.sine" in text) == (platform == "cpu")
    assert ("stablehlo.cosine" in text) == (platform == "cuda")


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_call_on_a_cpu_traces_only_the_cpu_config(transform):
    configs = []

    def compute(config, inputs, absent):
        configs.append(config)
        return {"result": apply_by_config(config, inputs["values"]), "absent": absent}

    call = transform(functools.partial(call_with_platform_config, compute))
    results = call({"values": VALUES}, None)
    assert configs == [CPU]
    assert results["absent"] is None
    assert_allclose(results["result"], np.sin(VALUES), 1e-6)
