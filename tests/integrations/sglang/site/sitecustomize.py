"""Lets SGLang be imported without the packages that the tests never call. Only SGLang sees a stand-in."""

import importlib.machinery
import sys
import types

_ABSENT = ("sgl_kernel", "torchvision", "xgrammar", "soundfile", "openai_harmony", "IPython")
# These two of SGLang's own use torchvision while they are imported.
_NEED_TORCHVISION = ("sglang.srt.configs.utils", "sglang.srt.multimodal.exact_gpu_image_preprocess")
_WORKING = {
    "is_arch_support_pdl": lambda: True,
    "weak_ref_tensor": lambda tensor: tensor,
    "register_image_processor": lambda *args, **kwargs: None,
    "register_processor": lambda *args, **kwargs: None,
}


def _callers():
    frame = sys._getframe(2)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def _attribute(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _WORKING.get(name) or _StandIn(f"{owner.__name__}.{name}", (_Unusable,), {})


class _StandIn(type):
    __getattr__ = _attribute


class _Unusable:
    def __init__(self, *args, **kwargs):
        if not any(module.startswith("sglang.srt.") and code == "<module>" for module, code in _callers()):
            raise NotImplementedError(f"{type(self).__name__} is not installed")

    @classmethod
    def __get_pydantic_core_schema__(cls, *args):
        return {"type": "any"}


class _Module(types.ModuleType):
    __getattr__ = _attribute


class _Finder:
    def find_spec(self, name, path=None, target=None):
        package = "torchvision" if name in _NEED_TORCHVISION else name.partition(".")[0]
        if package in _ABSENT and importlib.machinery.PathFinder.find_spec(package) is None:
            importer = next(
                (module for module, _ in _callers() if "importlib" not in module and module != __name__), ""
            )
            if importer.startswith("sglang."):
                return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
