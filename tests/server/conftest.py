import pytest
import serving


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return serving.save_model(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def llm(checkpoint):
    return serving.load(checkpoint)


@pytest.fixture(scope="module")
def client(llm):
    with serving.client_of(llm) as client:
        yield client
