"""What MkDocs needs beyond `mkdocs.yml`: the files outside `docs/` that the manual links to, and the commands' help."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PUBLISHED = [
    "README.md", "CHANGELOG.md", "LICENSE", "docs/**/*.md", "docs/**/*.png", "notebooks/*.md", "notebooks/*.ipynb",
    "notebooks/solutions/*.md", "notebooks/pictures/*", "binder/*.py", "workbench/**/*.py",
    "tests/pipeline/test_seams.py",
]  # fmt: skip
COMMANDS = "<!-- the commands' help -->"


def on_files(files: Files, config: Any) -> Files:
    """Lay the site out as the repository is laid out, so that one link works in both."""
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    return Files([*of_the_theme, *(File(path, str(ROOT), config.site_dir, use_directory_urls=True) for path in paths)])


def on_page_markdown(markdown: str, **_: Any) -> str:
    if COMMANDS not in markdown:
        return markdown
    command = [sys.executable, "-m", "typer", "workbench.cli", "utils", "docs", "--name", "workbench"]
    return markdown.replace(COMMANDS, "#" + subprocess.check_output(command, text=True))
