import pytest
import torch

import tensorwire.torch  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded(session):
    torch.manual_seed(0)
