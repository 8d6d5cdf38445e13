"""One file per op family: reference, features, kernel choice and test cases."""

import importlib
import pkgutil

# Importing a family registers its ops.
for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
