"""The docs say what the code does."""

import re
import shlex
import sys

import pytest
from conftest import ROOT

from fs_stepwise.cli import main

sys.path.append(str(ROOT / "scripts"))
import config_reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("leaderboard/*.md")]


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text("utf-8") == config_reference.render()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("name", ["data", "runs", "trials"])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{name}.md").read_text("utf-8")
    commands = re.findall(r"^fs-stepwise (\w+ --cfg digits.*)", text, re.MULTILINE)
    programs = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert commands or programs
    for command in commands:
        assert main(shlex.split(command)) == 0
    for program in programs:
        exec(program, {})
