"""How often a search keeps its budget. Each seed divides the labelled rows anew, and the search never sees one part."""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import workbench as wb

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRAINED_ON = 3000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with the public files")
parser.add_argument("classifier", type=Path, help="a classifier is trained and saved here, unless it is there")
parser.add_argument("--seeds", type=int, nargs="*", default=range(5))
parser.add_argument("--seconds", type=float, default=120)
parser.add_argument("--threads", type=int)
arguments = parser.parse_args()

lines = (arguments.data / "sst2-train.tsv").read_text().splitlines()
reviews = [{"text": text, "label": int(label)} for text, label in (line.split("\t") for line in lines)]
random.Random(0).shuffle(reviews)
lines = (arguments.data / "stsb-dev.csv").read_text().splitlines()
pairs = [{"text": first, "text_pair": second, "label": float(score)} for first, second, score in csv.reader(lines)]


def train(rows):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=2).train()
    optimizer = torch.optim.AdamW(model.parameters(), 7e-5, fused=True)
    rows = sorted(rows, key=lambda row: len(row["text"]))
    batches = [rows[start : start + 24] for start in range(0, len(rows), 24)]
    for batch in random.Random(0).sample(batches, len(batches)):
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([row["label"] for row in batch])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(arguments.classifier)
    tokenizer.save_pretrained(arguments.classifier)


if not arguments.classifier.exists():
    train(reviews[:TRAINED_ON])
SEARCHES = [
    (arguments.classifier, reviews[TRAINED_ON:], 2),
    (ENCODER, pairs, 1),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", pairs, 1),
]
for seed in arguments.seeds:
    for model, rows, budget in SEARCHES:
        shuffled = random.Random(seed).sample(rows, len(rows))
        fresh = shuffled[: len(rows) // 3]
        given = shuffled[len(rows) // 3 :]
        with tempfile.TemporaryDirectory() as folder:
            bench = wb.Workbench(model, data=fresh, calibration=given, workspace=folder, threads=arguments.threads)
            run = bench.search(budget, time_budget=arguments.seconds)
        lost = f"{run.quality.drop:.2f}" if run.ok else run.findings[0].message
        print(f"| {model} | {seed} | {budget} | {lost} | {len(run.trials)} trials | {run.recipe.label} |", flush=True)
