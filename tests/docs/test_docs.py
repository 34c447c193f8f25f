"""The manual's programs run and print what it says, and its links, names and quoted messages are real."""

import inspect
import re

import pytest

import torchshare
from tests.support import ROOT, needs_heap, programs_in, run_script
from tests.training.nodes import two_nodes
from tests.training.support import finish

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
# The program of docs/cuda.md needs the simulated driver, and runs in tests/cuda.
PROGRAMS = {
    f"{page}-{number}": program
    for page in PAGES
    for number, program in enumerate(programs_in(page))
    if page != "docs/cuda.md"
}


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_prints_what_its_comments_say(name, tmp_path):
    program = PROGRAMS[name]
    if "init_process_group" in program:
        (tmp_path / "program.py").write_text(program)
        with two_nodes([tmp_path / "program.py"]) as launchers:
            outputs = list(map(finish, launchers))
    else:
        outputs = [run_script(program).stdout]
    promised = re.findall(r"print\(.*\)  # (.*)", program)
    assert promised
    for output in outputs:
        assert [
            line[: len(start)] for line, start in zip(output.splitlines(), promised, strict=True)
        ] == promised


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in (ROOT / "README.md").read_text()] == []


def test_every_public_name_and_option_is_in_the_api_page():
    names = [
        *torchshare.__all__,
        *inspect.signature(torchshare.configure).parameters,
        *torchshare.stats()._fields,
    ]
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if not re.search(f"`{name}[`(]", text)] == []


def test_the_messages_of_the_troubleshooting_page_are_the_products():
    package = ROOT / "torchshare"
    source = "".join(
        path.read_text() for pattern in ("*.py", "*.cpp", "*.h") for path in package.rglob(pattern)
    )
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # a string that goes on in the next line
    tables = (ROOT / "docs/troubleshooting.md").read_text().split("## No message")[0]
    quoted = re.findall(r"`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", tables, re.MULTILINE)))
    assert len(quoted) > 20 and [text for text in quoted if text not in source] == []
