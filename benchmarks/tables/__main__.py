"""Rewrites the tables in the docs from benchmarks/results."""

from . import PAGES, filled

if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text()))
