"""Check the continuous batching of Hugging Face transformers: `with attach() as canary: model.generate_batch(...)`."""

from ._attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
