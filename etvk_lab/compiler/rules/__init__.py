"""The built-in rewrites. Within a stage, they run in the order of their files' names."""

import importlib
import pkgutil

# Importing a file registers its rules.
for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
