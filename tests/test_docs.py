"""The manual agrees with the code, and its links lead somewhere."""

import re
import runpy
import shlex

from pretrain.cli.main import commands
from pretrain.config.explain import known_keys
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_the_references_are_as_the_code_would_write_them():
    for path, page in runpy.run_path(ROOT / "tools" / "write_reference.py")["PAGES"].items():
        assert path.read_text() == page(), "run `make docs`"


def test_every_key_is_in_the_reference():
    page = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in known_keys() if key.count(".") == 1 and f"`{key}`" not in page] == []


def test_the_commands_parse():
    lines = re.findall(r"^pretrain (.*)", "".join(page.read_text() for page in PAGES).replace("\\\n", " "), re.M)
    assert len(lines) > 20
    for line in lines:
        command, words = commands, shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)


def test_links_and_the_codes_pointers_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), page
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    for file in (*ROOT.glob("pretrain/**/*.py"), *ROOT.glob("examples/*.py")):
        for path in re.findall(r"docs/[\w/-]+\.md", file.read_text()):
            assert (ROOT / path).exists(), file
