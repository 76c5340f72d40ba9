"""Runs the manual's examples: each page's python and bash blocks, in order, in one empty directory.

A block that follows the line `<!-- not run -->` is only checked for syntax.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from workflows.command_reference import render_pages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(python|bash)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-zA-Z][\w-]*")
MISSING_MODULES = [name for name in ("onnxruntime", "catboost") if not find_spec(name)]  # no wheels for Python 3.15


def get_page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))], ids=get_page_name
)
def test_examples_run(page, tmp_path, monkeypatch):
    for directory in ("workflows", "examples"):
        (tmp_path / directory).symlink_to(ROOT / directory)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    for skip_marker, language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        is_skipped = skip_marker or any(name in code for name in MISSING_MODULES)
        if language == "bash":
            flags = ["-n"] if is_skipped else ["-e", "-o", "pipefail"]
            process = subprocess.run(["bash", *flags, "-c", code], capture_output=True, text=True, timeout=600)
            assert process.returncode == 0, f"{code}\n{process.stdout}{process.stderr}"
        else:
            compiled = compile(code, get_page_name(page), "exec")
            if not is_skipped:
                exec(compiled, namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?://)([^)#\s]+)", CODE_BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_option_reference_is_current():
    stale_pages = [page.name for page, expected in render_pages().items() if page.read_text("utf-8") != expected]
    assert stale_pages == [], "run `python -m workflows.command_reference`"


def test_pages_mention_only_flags_in_the_reference():
    parts = [text.partition("<!-- The rest of this page") for text in render_pages().values()]
    listed_flags = {flag for _, _, reference in parts for flag in FLAG.findall(reference)}
    assert {flag for prose, _, _ in parts for flag in FLAG.findall(prose)} - listed_flags == set()
