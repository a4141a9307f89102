import subprocess
import sys

import httpx
import pytest
from support import programs
from support.http_server import TOKEN, build_auth_headers, run_serve_command

pytestmark = [pytest.mark.services, pytest.mark.timeout(400)]


def install_schemathesis():
    """Install Schemathesis in its own environment, because it pins an older jsonschema-rs."""
    directory = programs.INSTALL_DIRECTORY / "schemathesis"
    if not (directory / "bin/schemathesis").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        install_command = [directory / "bin/python", "-m", "pip", "install", "-q"]
        subprocess.run([*install_command, "schemathesis>=4,<5"], check=True)
    return directory / "bin/schemathesis"


# Real ids let generated requests get past the 404s. With `follow`, a stream would never end.
_CONFIG = """
[dictionaries.conversations]
values = ["done", "paused", "unknown"]
[dictionaries.owners]
values = [""]
[parameters]
"query.owner" = { dictionary = "owners", probability = 0.7 }
"query.follow" = false
"path.id" = { dictionary = "conversations", probability = 0.6 }
"""


def test_no_generated_request_returns_a_5xx_or_a_body_outside_the_schema(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(_CONFIG)
    with run_serve_command(tmp_path) as (_, link):
        for conversation_id, text in {
            "done": "say hi",
            "paused": "refund A 1",
            "unknown": "wire",
        }.items():
            url = f"{link}api/conversations/{conversation_id}/messages?wait=true"
            httpx.post(
                url, json={"text": text}, headers=build_auth_headers(), timeout=60
            ).raise_for_status()
        checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
        command = [install_schemathesis(), "run", f"{link}api/openapi.json", "--url", link[:-1]]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--checks", checks]
        command += ["--exclude-operation-id", "stream_timeline_updates"]  # It never ends.
        command += ["--seed", "1", "--max-examples", "100", "--phases", "examples,coverage,fuzzing"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(process.stdout, process.stderr)
    assert process.returncode == 0
