"""Check Hugging Face transformers: `with attach() as canary: model.generate(...)`, or `model.generate_batch(...)`."""

from .attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
