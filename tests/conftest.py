import gc
import os
import resource
import signal
import tempfile

import pytest
from support.model_server import ModelServer

# A background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A store that a test abandons to simulate a crash keeps its files open until it is collected.
_hard_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
if _hard_file_limit != resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_hard_file_limit, 65_536), _hard_file_limit))

# Unless they are told not to, the clouds' libraries look for credentials at metadata addresses.
# google-auth reads its variable on import.
_CLOUD_ISOLATION_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
for _name in list(os.environ):
    if _name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCLOUD_", "CLOUD_ML_", "ANTHROPIC_VERTEX_")):
        del os.environ[_name]
os.environ.update(_CLOUD_ISOLATION_VARIABLES)


def pytest_configure(config):
    # Hypothesis looks for the referrers of its PRNG with `gc`, which does not list frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which would traverse them each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def _homes_directory(tmp_path_factory):
    """The parent of each test's home. `mktemp` lists its own directory on every call."""
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, _homes_directory):
    """Keep tests away from the developer's providers, store, keys and configuration."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_ENDPOINT")):
            if not name.startswith("HF_"):
                monkeypatch.delenv(name)
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    monkeypatch.delenv("TURNKEEP_MODEL", raising=False)
    monkeypatch.delenv("TURNKEEP_STORE", raising=False)
    monkeypatch.setenv("TURNKEEP_HOME", tempfile.mkdtemp(dir=_homes_directory))


@pytest.fixture
def serve():
    """Return a function that starts a `ModelServer` with the given replies."""
    servers = []

    def start_server(*replies):
        servers.append(ModelServer(*replies))
        return servers[-1]

    yield start_server
    for server in servers:
        server.close()
