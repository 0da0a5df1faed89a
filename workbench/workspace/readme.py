"""The saved folder's README: what was measured, and the lines that load the model in each client."""

import re
from pathlib import PurePath

from workbench.core import RunRecord, card

OPTIMUM = {
    "text-classification": ("SequenceClassification", "text-classification", '"A fine film."'),
    "regression": ("SequenceClassification", "text-classification", '{"text": "A query", "text_pair": "A passage"}'),
    "question-answering": ("QuestionAnswering", "question-answering", 'question="Who won?", context="Ada won."'),
    "token-classification": ("TokenClassification", "token-classification", '"Ada lives in London."'),
    "embeddings": ("FeatureExtraction", "feature-extraction", '"A text"'),
    "feature-extraction": ("FeatureExtraction", "feature-extraction", '"A text"'),
    "fill-mask": ("MaskedLM", "fill-mask", 'f"The soup needs {ask.tokenizer.mask_token}."'),
    "text-generation": ("CausalLM", "text-generation", '"Once upon a time", max_new_tokens=20'),
    "image-classification": ("ImageClassification", "image-classification", "picture"),
    "image-embeddings": ("FeatureExtraction", "image-feature-extraction", "picture"),
}  # fmt: skip
"""For each task: Optimum's class, the pipeline's name, and what to ask it."""
SENTENCE_TRANSFORMERS = {
    "embeddings": ("SentenceTransformer", 'encode(["A text", "Another text"])'),
    "regression": ("CrossEncoder", 'predict([("A query", "A passage")])'),
    "pooled-regression": ("CrossEncoder", 'predict([("A query", "A passage")])'),
}
JAVASCRIPT = {
    "text-classification": '"A fine film."',
    "question-answering": '"Who wrote it?", "Ada wrote it."',
    "token-classification": '"Ada lives in London."',
    "feature-extraction": '"A text"',
    "image-classification": "picture",
    "fill-mask": "`The soup needs ${ask.tokenizer.mask_token}.`",
}
WITH_TENSORS = """import {{ AutoModel, AutoTokenizer }} from "@huggingface/transformers";

const tokenizer = await AutoTokenizer.from_pretrained(folder);
const model = await AutoModel.from_pretrained(folder, {{ dtype: "fp32" }});
const {{ {output} }} = await model(tokenizer({texts}padding: true, truncation: true }}));
console.log({output}.tolist());"""
TENSORS = {
    "embeddings": {"output": "sentence_embedding", "texts": '["A text"], { '},
    "regression": {"output": "logits", "texts": '["A query"], { text_pair: ["A passage"], '},
}
HUB_TASKS = {"embeddings": "sentence-similarity", "regression": "text-ranking", "pooled-regression": "text-ranking"}
HUB_TASKS["image-embeddings"] = "image-feature-extraction"


def text(run: RunRecord, layout: str) -> str:
    """Return the README. For the Hub it is a model card, which opens with the fields that the Hub reads."""
    model = run.job.model
    from_hub = model.on_disk and model.folder.name == model.fingerprint
    name = model.name if from_hub else PurePath(model.name).name  # a folder's path is nobody else's business
    figures = "".join(f"| {' | '.join(map(_plain, figure))} |\n" for figure in card.headlines(run))
    cautions = [
        x for x in run.findings if x.severity == "warning" or x.code in ("quality-drop", "index", "bundled-sample")
    ]
    parts = [
        f"# {_plain(name)}: {_plain(run.recipe.label)}",
        f"{_plain(card.verdict(run))} The licence of the original model applies to this one.",
        f"| Measured | Against the original | Setting |\n|---|---|---|\n{figures}".strip(),
        _plain(" ".join([*card.small_print(run), f"Timed on {run.environment.get('cpu', 'one CPU')}."])),
        "\n".join(f"- {_plain(finding.message)}" for finding in cautions),
        "## Use it\n\nBelow, `folder` is the path of this folder, or its name on the Hub."
        + " `picture` is the path of a picture." * run.job.task.startswith("image"),
        *(f"### {client}\n\n```{language}\n{code}\n```" for client, language, code in clients(run, layout)),
        "## The recipe\n\nIt was made with Transformer Workbench.",
        f"```json\n{run.recipe.model_dump_json(exclude_defaults=True)}\n```",
    ]
    return (
        (_hub_fields(run, name if from_hub else None) if layout == "hub" else "")
        + "\n\n".join(filter(None, parts))
        + "\n"
    )


def clients(run: RunRecord, layout: str) -> list[tuple[str, str, str]]:
    """Return the name, the language and the lines of each client that can load this folder."""
    task, found = run.job.task, []
    pooled = task not in ("embeddings", "pooled-regression") or "modules.json" in run.files  # 0.1.0 left it out
    fixed = run.recipe.lengths or run.recipe.fixed_batch
    if run.recipe.target == "onnx" and pooled and not fixed:
        if task in SENTENCE_TRANSFORMERS:
            name, call = SENTENCE_TRANSFORMERS[task]
            code = f"from sentence_transformers import {name}\n\n"
            code += f'model = {name}(folder, backend="onnx")\nprint(model.{call})'
            found.append(("sentence-transformers", "python", code))
        if task in OPTIMUM:
            found.append(("Optimum", "python", _optimum(run, layout)))
        if layout == "hub" and task in TENSORS:
            found.append(("transformers.js", "js", WITH_TENSORS.format_map(TENSORS[task])))
        elif layout == "hub" and task in JAVASCRIPT:
            code = 'import { pipeline } from "@huggingface/transformers";\n\n'
            code += f'const ask = await pipeline("{task}", folder, {{ dtype: "fp32" }});\n'
            found.append(("transformers.js", "js", f"{code}console.log(await ask({JAVASCRIPT[task]}));"))
    return [*found, ("With the runtime alone", "sh", "python run_model.py  # also checks the saved answers here")]


def _optimum(run: RunRecord, layout: str) -> str:
    kind, pipeline, question = OPTIMUM[run.job.task]
    options = ', subfolder="onnx"' * (layout == "hub") + ", use_cache=False" * (
        kind == "CausalLM" and not run.recipe.kv_cache
    )
    reader = "image_processor" if question == "picture" else "tokenizer"
    return (
        f"from optimum.onnxruntime import ORTModelFor{kind}\nfrom transformers import pipeline\n\n"
        f"model = ORTModelFor{kind}.from_pretrained(folder{options})\n"
        f'ask = pipeline("{pipeline}", model=model, {reader}=folder)\nprint(ask({question}))'
    )


def _hub_fields(run: RunRecord, base_model: str | None) -> str:
    from huggingface_hub import ModelCardData

    task = run.job.task
    fields = ModelCardData(
        base_model=base_model,
        base_model_relation="quantized" if base_model and run.recipe.quantizes else None,
        library_name="sentence-transformers" if task in SENTENCE_TRANSFORMERS else "transformers",
        pipeline_tag=HUB_TASKS.get(task, task) if task in HUB_TASKS or task in OPTIMUM else None,
        tags=["onnx", "transformers.js"],
    )
    return f"---\n{fields.to_yaml()}\n---\n\n"


def _plain(words: str) -> str:
    """Return the words so that Markdown shows them as they are."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(words.split()))
