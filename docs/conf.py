"""Sphinx's settings for `make docs`. The pages are plain Markdown, so that a git host shows them too."""

import re

project = html_title = "fedloom"
extensions = ["myst_parser"]
myst_heading_anchors = 3
highlight_language = "none"

html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False


def add_the_sidebar(app, name, source):
    """Each section of the front page becomes a group of the pages that it links to."""
    if name != "index":
        return
    for caption, text in re.findall(r"^## ([^\n]*)(.*?)(?=^## |\Z)", source[0], re.M | re.S):
        if pages := re.findall(r"\]\(([\w-]+)\.md\)", text):
            source[0] += "\n".join(
                ["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""]
            )


def setup(app):
    app.connect("source-read", add_the_sidebar)
