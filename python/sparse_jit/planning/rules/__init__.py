"""The rules, with one module for each family. An operation without a rule runs dense."""

import importlib
import pkgutil

from .table import RULES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
