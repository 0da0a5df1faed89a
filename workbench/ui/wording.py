"""Messages as the panels give them. Where a control does the job, the way to do it in Python is left out."""

import re

FOR_PYTHON = re.compile(
    r",(?: or)? with (?:labels|columns)=.*?--(?:labels|columns)(?:, as in labels=\{.*?\})?"
    r"|, or give columns=\{.*?\}"
    r"| A likely mapping is labels=\{.*\}\."
    r"| A label that is mapped to None has its rows left out\."
    r"| sheet= chooses another\."
    r"| with encoding='\w+', with --encoding or"
)


def without_python(message: str) -> str:
    return FOR_PYTHON.sub("", message).replace("Name one with sheet=.", "Choose one under Data.")
