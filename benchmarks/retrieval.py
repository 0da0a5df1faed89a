"""Documents a second and nDCG@10 in sentence-transformers: its own exports, and saved folders of ours.

Run it with the Python of an environment that has sentence-transformers[onnx,openvino] and pytrec-eval-terrier.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pytrec_eval
import sentence_transformers as st

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("collection", type=Path, help="a folder in BEIR's layout")
parser.add_argument("saved", nargs="*", help="folders that the workbench saved")
arguments = parser.parse_args()


def texts(name):
    records = map(json.loads, (arguments.collection / f"{name}.jsonl").read_text().splitlines())
    return {x["_id"]: f"{x.get('title', '')} {x['text']}".strip() for x in records}


def openvino_int8(folder):
    """Quantize as export_static_quantized_openvino_model does, but calibrated on the collection's documents."""
    import datasets
    from optimum.intel import OVConfig, OVQuantizationConfig, OVQuantizer

    model = st.SentenceTransformer(arguments.model, backend="openvino", model_kwargs={"export": True})
    model.save(str(folder))
    rows = datasets.Dataset.from_dict(dict(model.tokenizer(list(documents.values())[:300], truncation=True)))
    config = OVConfig(quantization_config=OVQuantizationConfig())
    OVQuantizer.from_pretrained(model[0].auto_model).quantize(rows, folder / "int8", ov_config=config)
    file = next((folder / "int8").rglob("openvino_model.xml"))
    options = {"file_name": file.relative_to(folder).as_posix()}
    return st.SentenceTransformer(str(folder), backend="openvino", model_kwargs=options), file.with_suffix(".bin")


def onnx_int8(folder):
    model = st.SentenceTransformer(arguments.model, backend="onnx", model_kwargs={"export": True})
    model.save(str(folder))
    st.export_dynamic_quantized_onnx_model(model, "avx512_vnni", str(folder))
    file = "onnx/model_qint8_avx512_vnni.onnx"
    return st.SentenceTransformer(str(folder), backend="onnx", model_kwargs={"file_name": file}), folder / file


documents = texts("corpus")
queries = texts("queries")
judged = {}
for line in (arguments.collection / "qrels" / "test.tsv").read_text().splitlines()[1:]:
    query, document, grade = line.split("\t")
    judged.setdefault(query, {})[document] = int(grade)
with tempfile.TemporaryDirectory() as temporary:
    models = {"INT8 ONNX": onnx_int8(Path(temporary, "onnx")), "INT8 OpenVINO": openvino_int8(Path(temporary, "ov"))}
    models |= {
        x: (st.SentenceTransformer(x, backend="onnx"), next(Path(x).rglob("model.onnx"))) for x in arguments.saved
    }
    vectors = {x: [] for x in models}
    seconds = dict.fromkeys(models, 0.0)
    rows = list(documents.values())
    for start in range(0, len(rows), 128):  # the models take turns, so that a slow minute slows them all
        for name, (model, _) in models.items():
            model.encode(rows[:8])
            began = time.perf_counter()
            vectors[name].append(model.encode(rows[start : start + 128], normalize_embeddings=True))
            seconds[name] += time.perf_counter() - began
            time.sleep(0.2)
    print("| Model | Size | nDCG@10 | Documents a second |\n|---|---|---|---|")
    for name, (model, file) in models.items():
        scores = (model.encode(list(queries.values())) @ np.concatenate(vectors[name]).T).tolist()
        ranked = {query: dict(zip(documents, row, strict=True)) for query, row in zip(queries, scores, strict=True)}
        found = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10"}).evaluate(ranked).values()
        ndcg = 100 * np.mean([x["ndcg_cut_10"] for x in found])
        print(f"| {name} | {file.stat().st_size / 1e6:.1f} MB | {ndcg:.2f} | {len(rows) / seconds[name]:.0f} |")
