import pytest


def pytest_addoption(parser):
    parser.addoption("--probe-package", required=True)
    parser.addoption("--probe-image", required=True)


@pytest.fixture
def package(request):
    return request.config.getoption("--probe-package")


@pytest.fixture
def image(request):
    return request.config.getoption("--probe-image")
