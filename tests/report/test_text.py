"""Numbers, and blocks as terminal text and Markdown."""

import pytest

from opfit.report.document import Command, Facts, Heading, Paragraph, Span, Table
from opfit.report.markdown import render_markdown
from opfit.report.terminal import Terminal
from opfit.report.units import byte_size, percent, some


@pytest.mark.parametrize(
    ("share", "text"),
    [(0, "0%"), (1e-9, "<0.1%"), (0.4567, "45.7%"), (0.99999, ">99.9%"), (1, "100%")],
)
def test_a_share_is_never_rounded_to_all_or_nothing(share, text):
    assert percent(share) == text


def test_sizes_and_lists():
    sizes = [byte_size(count) for count in (None, 0, 999, 12_345, 999_999)]
    assert sizes == ["?", "0 B", "999 B", "12.3 kB", "1 MB"]
    assert some(["alpha", "beta", "gamma"], None, width=15) == "alpha +2 more"


def test_columns_line_up_and_the_last_one_wraps():
    table = Table(("name", "n", "text"), "<><", [("卷积层", "12", "one two three four five six")])
    assert Terminal(34).render([table]).splitlines() == [
        "  name     n  text",
        "  卷积层  12  one two three four",
        "              five six",
    ]


def test_commands_and_options_are_not_broken():
    text = Terminal(24).render([Paragraph("Please now add --shape x=1,3"), Command(">", "a " * 20)])
    assert text.splitlines() == ["Please now add", "--shape x=1,3", "", "> " + "a " * 20]


def test_control_characters_are_shown_as_text():
    name = "a\x1b[2J\n\u202eb"
    blocks = [Heading(name), Facts([("at", Span(name, "name"))]), Command("Try:", name)]
    assert Terminal().render(blocks).count(r"a\x1b[2J\n\u202eb") == 3


def test_markdown_in_names_is_shown_as_text():
    table = Table(("a", "b"), "<>", [("<b>*x*|[y](z) a_b @me", Span("p|`q`", "name"))])
    assert render_markdown([table]).splitlines() == [
        "| a | b |",
        "|:--|--:|",
        r"| \<b\>\*x\*\|\[y\](z) a_b @&#8288;me | `` p\|`q` `` |",
    ]
