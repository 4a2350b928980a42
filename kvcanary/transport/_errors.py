"""What can go wrong in a transfer, apart from a bad argument."""


class TransportError(RuntimeError):
    """A pool could not be created, reached or used."""


class PoolFullError(TransportError):
    """There is no room now. Nothing has changed: publish again once consumers have caught up."""


class StaleHandleError(TransportError):
    """The handle's chunk is no longer this consumer's to read."""


class ProducerGoneError(TransportError):
    """The pool was closed, or its process died or does not answer."""
