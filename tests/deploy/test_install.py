"""What `pip install` gives a user: a wheel's files, with the newest release of each dependency."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.servers import serve

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_an_install_without_constraints_serves(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([tmp_path / "bin/pip", "install", "--quiet", "--no-compile", ROOT], check=True)

    with serve(command=[tmp_path / "bin/emeritus"]) as server:
        picture = (ROOT / "tests/pictures/7.png").read_bytes()
        for name in ("digits-torch7", "digits-mxnet"):
            answer = server.http.post(f"/models/{name}/predict", files={"data": picture}).json()
            assert answer["predictions"][0][0]["label"] == "7"
        assert [server.http.get(path).status_code for path in ("/", "/docs")] == [200, 200]
