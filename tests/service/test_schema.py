"""Generated requests get no server error, and no answer that the OpenAPI schema does not describe."""

import subprocess
import sys
from pathlib import Path

from tests import onnx_models
from tests.service.harness import start_service

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis_finds_nothing(tmp_path):
    with start_service(tmp_path, wait_seconds=60) as service:
        job = service.ended(service.submit(onnx_models.doubling()))
        (tmp_path / "schemathesis.toml").write_text(
            f'[[operations]]\ninclude-path-regex = "artifacts|events|rerun"\n'
            f'parameters = {{ job_id = "{job["id"]}" }}\n'
        )
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.http.base_url}/openapi.json"]
        command += ["--checks", CHECKS, "--seed", "1", "--max-examples", "12", "--phases", "coverage,fuzzing"]
        result = subprocess.run(
            [*command, "--generation-database", "none"], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
    assert result.returncode == 0, result.stdout[-6000:]
