import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.servers import serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
START, CALL, OWN_MODEL = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "*"}
    result = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_readmes_first_screen_reaches_a_prediction():
    recipe = shell(f"env -u MAKEFLAGS -u ARGS {START.strip()} --dry-run --no-print-directory", ROOT).splitlines()

    with serve() as server:
        answer = json.loads(shell(CALL.replace("localhost:8000", f"127.0.0.1:{server.http_port}"), ROOT))

    assert recipe[-1].strip() == ".venv/bin/emeritus serve"
    assert [item["label"] for item in answer["predictions"][0]] == ["7"]


def test_readmes_steps_for_your_own_model(tmp_path):
    for folder in ("model_store/examples", "tests/pictures"):
        (tmp_path / folder).parent.mkdir()
        (tmp_path / folder).symlink_to(ROOT / folder)

    printed = shell(OWN_MODEL, tmp_path)

    (scores,) = json.loads(re.search(r'^\{"model".*', printed, re.MULTILINE)[0])["outputs"].popitem()[1]
    assert scores.index(max(scores)) == 7
    assert "mine matches reference.npz" in printed
    assert (tmp_path / "mine.onnx").stat().st_size


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
