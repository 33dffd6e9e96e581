from pathlib import Path

import pytest

from firstword.bench import Endpoint, Prices
from firstword.errors import FirstwordError
from firstword.tools.bench.endpoint_file import read_endpoints

FILE = Path(__file__).parent / "fixtures" / "endpoints_v1.toml"


def test_a_version_1_file_reads():
    local, hosted = read_endpoints(FILE)
    assert local.label == "http://localhost:8000"
    assert hosted == Endpoint(
        "https://llm.example/v1",
        name="hosted",
        model="large",
        api="responses",
        key_env="HOSTED_KEY",
        headers={"X-Team": "${TEAM}"},
        body={"service_tier": "priority"},
        prices=Prices(input=2.5, output=10, cached=0.25),
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "reads version 1"),
        ('key_env = "HOSTED_KEY"', 'key = "sk-secret"', 'endpoint 2: there is no setting "key"'),
        ('"HOSTED_KEY"', "sk-secret", "line 11"),
        ("input = 2.5", "input = -1", "zero or more"),
        ("input = 2.5, ", "", '"input" is missing'),
        ('"responses"', '"grpc"', "no API 'grpc'"),
        ("https://llm", "ftp://me:sk-secret@llm", "not an HTTP address"),
    ],
)
def test_a_mistake_is_located_and_no_secret_is_quoted(tmp_path, old, new, cause):
    (path := tmp_path / "endpoints.toml").write_text(FILE.read_text().replace(old, new))
    with pytest.raises(FirstwordError, match=cause) as raised:
        read_endpoints(path)
    assert "sk-secret" not in str(raised.value)
