"""The manual's links lead somewhere, and the commands on its how-to pages run as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers

from workbench.data import SAMPLES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.md"), *ROOT.glob("notebooks/*.ipynb")]


def prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join("".join(x["source"]) for x in json.loads(text)["cells"] if x["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.S)


def test_links_and_named_files_exist():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", prose(target), re.M)
                assert anchor in (re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings), page.name
        assert not [name for name in re.findall(r"`(workbench/\S+\.py)`", prose(page)) if not (ROOT / name).exists()]


def follow(page, folder):
    """Run each block of a page, and return what it printed and its exit status."""
    blocks = re.findall(
        r"```(sh|python)\n(.*?)```", (ROOT / "docs" / "how-to" / page).read_text(encoding="utf-8"), re.S
    )
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = (["sh", "-ec", code] if kind == "sh" else [sys.executable, "-c", code] for kind, code in blocks)
    return [subprocess.run(x, cwd=folder, env=environment, capture_output=True, text=True) for x in commands]


@pytest.mark.slow
def test_speed_up_a_classifier(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "my-classifier")
    for name, role in (("dev.tsv", "evaluation"), ("train.tsv", "calibration")):
        shutil.copyfile(SAMPLES / f"reviews-{role}.tsv", tmp_path / name)
    done = follow("classifier.md", tmp_path)
    assert [x.stderr[-500:] for x in done if x.returncode] == []
    assert "search result" in done[1].stdout and "saved answers match" in done[2].stdout


@pytest.mark.slow
def test_shrink_an_embedder(tmp_path):
    tiny.save(tiny.build("bert", transformers.AutoModel, initializer_range=0.05), tmp_path / "my-embedder")
    texts = dict(enumerate(tiny.sample("evaluation").texts[:120]))
    queries = {key: " ".join(texts[key].split()[:8]) for key in range(60)}
    (tmp_path / "my-collection" / "qrels").mkdir(parents=True)
    for name, rows in (("corpus", texts), ("queries", queries)):
        lines = (json.dumps({"_id": f"{name}{key}", "text": text}) for key, text in rows.items())
        (tmp_path / "my-collection" / f"{name}.jsonl").write_text("\n".join(lines))
    (tmp_path / "my-collection/qrels/test.tsv").write_text("".join(f"queries{x}\tcorpus{x}\t1\n" for x in queries))
    done = follow("embedder.md", tmp_path)
    assert [x.stderr[-500:] for x in done if x.returncode] == []
    assert "nDCG@10" in done[0].stdout and "[index]" in done[0].stdout and "saved answers match" in done[2].stdout


@pytest.mark.slow
def test_find_out_why_an_export_is_wrong(trained, tmp_path):
    class ForgetsTheMask(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.model(input_ids, token_type_ids=token_type_ids).logits + 0 * attention_mask[:, :1]

    shutil.copytree(trained, tmp_path / "my-model")
    names, ids = ["input_ids", "attention_mask", "token_type_ids"], torch.ones(2, 8, dtype=torch.int64)
    options = {"input_names": names, "dynamic_axes": {x: {0: "batch", 1: "length"} for x in names}, "dynamo": False}
    torch.onnx.export(ForgetsTheMask().eval(), (ids,) * 3, tmp_path / "model.onnx", output_names=["logits"], **options)
    shutil.copyfile(SAMPLES / "reviews-evaluation.tsv", tmp_path / "dev.tsv")
    compared, traced, in_python, mended, exported, pasted = follow("wrong-export.md", tmp_path)
    assert compared.returncode == 1 and re.search(r"error \[(in|out)put-mismatch\]", compared.stdout)
    assert traced.returncode == 1 and "does not apply the attention mask" in traced.stdout
    assert [x.stderr[-500:] for x in (in_python, mended, exported) if x.returncode] == []
    assert "The export matches PyTorch." in mended.stdout and (tmp_path / "mended/model.onnx").exists()
    assert "shape-frozen" in pasted.stdout
