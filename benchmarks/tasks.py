"""INT8 and a short search on a model for each task, on public data where there is some."""

import argparse
import tempfile
from pathlib import Path

import workbench as wb

MODELS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": "stsb-dev.csv",
    "sentence-transformers/all-MiniLM-L6-v2": "stsb-dev.csv",
    "distilbert/distilbert-base-cased-distilled-squad": "xquad.en.json",
    "dslim/bert-base-NER": None,
    "albert/albert-base-v2": "sst2-dev.tsv",
    "distilbert/distilgpt2": "wikitext2-valid.txt",
    "google-bert/bert-base-uncased": "wikitext2-valid.txt",
    "FacebookAI/roberta-base": "wikitext2-valid.txt",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "wikitext2-valid.txt",
}
ROWS = {"xquad.en.json": 500, "wikitext2-valid.txt": 150}


def figures(run):
    if not run.ok:
        return f"{next(finding.code for finding in run.findings if finding.severity == 'error')} | | | "
    quality = run.quality
    notes = "".join(f" ({x.code})" for x in run.findings if x.code == "quality-drop")
    size = f"{run.size_bytes / 1e6:.0f} MB, {run.size.original / run.size_bytes:.1f}\u00d7"
    score = f"{quality.metric} {quality.after(0):.1f} \u2192 {quality.figure:.1f}{notes}"
    return f"{run.recipe.label} | {size} | {run.latency.speedup:.1f}\u00d7 | {score}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with the public files")
parser.add_argument("--only", default="", help="a part of a model's name")
parser.add_argument("--seconds", type=float, default=120, help="for each search; 0 for none")
arguments = parser.parse_args()
print("| Model | Recipe | Size | Speed-up | Quality |\n" + "|---" * 5 + "|")
for model, file in MODELS.items():
    if arguments.only in model:
        with tempfile.TemporaryDirectory() as folder:
            bench = wb.Workbench(model, data=file and arguments.data / file, max_rows=ROWS.get(file), workspace=folder)
            print(f"| `{model}` | {figures(bench.run(wb.Recipe(quantize='int8-dynamic')))} |", flush=True)
            if arguments.seconds:
                print(f"| | search: {figures(bench.search(2, time_budget=arguments.seconds))} |", flush=True)
