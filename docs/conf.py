"""The manual as a site: `.ci/long site`. Its source is the repository, so that the plain files' links hold."""

project = html_title = "manyfit"
extensions = ["myst_parser", "sphinx_external_toc"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*"]  # or Sphinx walks the environments, and through a link of Wine's the whole disk
external_toc_path = "docs/contents.yml"
myst_heading_anchors = 3
smartquotes = False  # which would make a dash of a flag
html_theme = "furo"
