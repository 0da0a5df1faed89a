"""How a cascade treats text like its calibration text, long texts, and text of other kinds."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import workbench as wb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with SST-2, STS-B and WikiText-2")
parser.add_argument("--workspace", help="keep the runs here")
arguments = parser.parse_args()


def lines(name):
    return (arguments.data / name).read_text(encoding="utf-8").splitlines()


def answers(run, texts):
    tokenizer = Tokenizer.from_file(str(run.folder / "tokenizer.json"))
    session = onnxruntime.InferenceSession(run.folder / "model.onnx")
    rows = [np.array([tokenizer.encode(text).ids[:512]]) for text in texts]
    return np.concatenate([session.run(None, {"input_ids": x, "attention_mask": np.ones_like(x)})[0] for x in rows])


reviews = [line.split("\t")[1] for line in lines("sst2-dev.tsv")[1:]]
sentences = [part for line in lines("wikitext2-valid.txt") for part in line.split(" . ") if 40 < len(part) < 200]
kinds = {
    "Film reviews": reviews,
    "Six of them joined": [" ".join(reviews[start : start + 6]) for start in range(0, len(reviews) - 6, 6)],
    "Sentences of Wikipedia": sentences[:800],
    "Captions and news of STS-B": [row[0] for row in csv.reader(lines("stsb-dev.csv"))][::2],
}
with tempfile.TemporaryDirectory() as folder:
    data = {"data": arguments.data / "sst2-dev.tsv", "calibration": arguments.data / "sst2-train.tsv"}
    bench = wb.Workbench(workspace=arguments.workspace or folder, **data)
    recipe = wb.Recipe(quantize="int8-static", embeddings="int4")
    large, cascade = bench.run(recipe), bench.run(recipe.replace(cascade=0.65))
    print(cascade)
    for point in cascade.cascade.curve:
        print(f"| {point.share:.0%} | {point.early:.0%} | {1 / point.time:.2f} | {point.quality.drop:.1f} |")
    for kind, texts in kinds.items():
        ours, theirs = answers(cascade, texts), answers(large, texts)
        is_early = ~np.isclose(ours, theirs, atol=1e-4).all(1)
        print(f"| {kind} | {is_early.mean():.0%} | {np.mean(ours.argmax(1) != theirs.argmax(1)):.1%} |")
