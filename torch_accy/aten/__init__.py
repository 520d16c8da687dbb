"""What each ATen op means in the accy graph. Importing a family's file registers its rules."""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
