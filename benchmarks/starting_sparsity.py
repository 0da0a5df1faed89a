"""What each kind of pruning costs at the sparsity that it starts at, on a model for each task."""

import argparse
import tempfile
from pathlib import Path

import workbench as wb

MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("sst2-dev.tsv", 300),
    "sentence-transformers/all-MiniLM-L6-v2": ("stsb-dev.csv", 300),
    "distilbert/distilgpt2": ("wikitext2-valid.txt", 30),
    "google/vit-base-patch16-224": ("imagenet", 130),
    "distilbert/distilbert-base-cased-distilled-squad": ("xquad.en.json", 150),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with the public files")
parser.add_argument("--only", default="", help="a part of a model's name")
parser.add_argument("--kinds", nargs="+", default=["structured", "magnitude", "block"])
parser.add_argument("--sparsity", type=float, help="in place of the starting one")
arguments = parser.parse_args()
print("| Model | Recipe | Quality |\n|---|---|---|")
for model, (file, rows) in MODELS.items():
    if arguments.only not in model:
        continue
    with tempfile.TemporaryDirectory() as folder:
        bench = wb.Workbench(model, data=arguments.data / file, max_rows=rows, workspace=folder)
        for kind in arguments.kinds:
            run = bench.run(wb.Recipe(prune=kind, sparsity=arguments.sparsity))
            run.require_ok("score")
            score = f"{run.quality.metric} {run.quality.after(0):.1f} to {run.quality.figure:.1f}"
            print(f"| `{model}` | {run.recipe.label} | {score}, on {run.quality.rows} rows |", flush=True)
