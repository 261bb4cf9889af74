"""Fit thousands to millions of small linear models at once, with the accuracy of an SVD."""

import importlib
from types import ModuleType

from jaxtls._api.covariance import Covariance, covariance
from jaxtls._api.ols import ols
from jaxtls._api.options import HAC, Correlated
from jaxtls._api.pcr import pcr
from jaxtls._api.spectrum import spectrum
from jaxtls._api.stepwise import stepwise
from jaxtls._api.tls import tls
from jaxtls._api.wtls import wtls
from jaxtls._arx.arx import arx
from jaxtls._arx.check import Check
from jaxtls._arx.lags import lagged
from jaxtls._arx.model import ARX
from jaxtls._arx.noise import SignalNoise
from jaxtls._arx.orders import Orders, arx_orders
from jaxtls._arx.state_space import StateSpace
from jaxtls._core.status import Status
from jaxtls._execution.progress import progress
from jaxtls._results.fit import Fit
from jaxtls._results.spectrum import Spectrum
from jaxtls._windows.specs import Expanding, Exponential, Sliding

__all__ = [
    "ARX",
    "HAC",
    "Check",
    "Correlated",
    "Covariance",
    "Expanding",
    "Exponential",
    "Fit",
    "Orders",
    "SignalNoise",
    "Sliding",
    "Spectrum",
    "StateSpace",
    "Status",
    "arx",
    "arx_orders",
    "covariance",
    "lagged",
    "ols",
    "pcr",
    "progress",
    "spectrum",
    "stepwise",
    "tls",
    "wtls",
]


def __getattr__(name: str) -> ModuleType:
    """Import an adapter module, and with it its optional dependency, on first access."""
    if name in ("plot", "sklearn", "xarray"):
        return importlib.import_module(f"jaxtls.{name}")
    raise AttributeError(f"module 'jaxtls' has no attribute {name!r}")
