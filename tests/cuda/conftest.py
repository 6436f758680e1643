import gpu
import pytest
import torch


def pytest_report_header():
    return f"device: {gpu.name()}"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# The stand-in has no CUDA graphs, nor streams.
collect_ignore = ["test_graphs.py"] if gpu.STANDIN else []
