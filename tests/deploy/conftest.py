import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run():
    """What a program prints, run from the project's root."""

    def printed(*command, **options):
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return printed
