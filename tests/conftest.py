import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support", "small_graphs")
torch.set_num_threads(1)  # Each core has a test process of its own.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
