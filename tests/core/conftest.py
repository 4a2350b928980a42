import pytest
from toy import Toy


@pytest.fixture
def toy(backend, kvcanary_device):
    return lambda **options: Toy(kvcanary_device, backend, **options)
