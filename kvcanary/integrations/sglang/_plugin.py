from .plugin import install

__all__ = ["install"]
