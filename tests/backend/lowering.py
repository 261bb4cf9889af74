"""Inspection of the StableHLO that a function lowers to. Nothing is compiled or executed."""

import re

import jax


def lower_to_text(function, *arguments, platform="cpu"):
    """Return the StableHLO of `function(*arguments)` for `platform`."""
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


def count_reductions(function, *arguments, platform="cpu"):
    """Return the number of plain and windowed reductions in `function(*arguments)`."""
    text = lower_to_text(function, *arguments, platform=platform)
    return len(re.findall(r'stablehlo\.reduce(?:_window")?\(', text))
