import gpu
import pytest
import torch


def pytest_report_header():
    return f"device: {gpu.name()}"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
