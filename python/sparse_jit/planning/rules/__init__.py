"""The rules, one module to a family of operations. What has no rule runs dense."""

import importlib
import pkgutil

from .table import RULES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
