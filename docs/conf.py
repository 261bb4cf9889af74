"""Sphinx configuration.

The source directory is the repository root, so relative links work on GitHub and in the HTML.
"""

project = html_title = "jaxtls"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "literal"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
napoleon_use_ivar = True
myst_heading_anchors = 3
# The test suite executes the notebooks, so Sphinx renders their stored outputs.
nb_execution_mode = "off"
