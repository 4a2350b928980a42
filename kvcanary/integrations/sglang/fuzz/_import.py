"""Import SGLang's scheduling modules where torchvision or IPython is not installed."""

import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

_ADAPTER = "kvcanary.integrations.sglang.fuzz._bookkeeper"
# The scheduling modules import every model's configuration. A few of those name torchvision's transforms, and
# register image processors through the last module here. No workload holds an image.
_IMAGE_MODULES = ("torchvision", "torchvision.transforms", "torchvision.transforms.functional")
_REGISTRAR = "sglang.srt.configs.utils"


def import_sglang() -> None:
    if _ADAPTER in sys.modules:
        return
    stand_ins: tuple[str, ...] = () if find_spec("torchvision") else (*_IMAGE_MODULES, _REGISTRAR)
    if not find_spec("IPython"):  # SGLang 0.5.23 imports it to show things in notebooks
        stand_ins += ("IPython", "IPython.display")
    import_module("transformers.utils").is_torchvision_available()  # it remembers, so it must not see a stand-in
    sys.modules.update({name: MagicMock() for name in stand_ins})
    try:
        import_module(_ADAPTER)
    finally:
        for name in stand_ins:
            del sys.modules[name]
