"""What the manual says of the repository, and its links."""

import re

import pytest

from tests.runs import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "recipes" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_reading_order_names_files_that_exist():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Reading order")[1].split("\n## ")[0]
    files = re.findall(r"`(\S+\.py)`", section)
    assert files and all((ROOT / "verl_lite" / file).exists() for file in files)


def test_no_keys_description_opens_by_pointing_at_another():
    descriptions = re.findall(r"(?m)^\| `.*\| (.+) \|$", (ROOT / "docs" / "config.md").read_text())
    assert len(descriptions) > 200
    assert not [one for one in descriptions if re.match(r"(It|Its|Their|That|Those|Otherwise|The same)\b", one)]
