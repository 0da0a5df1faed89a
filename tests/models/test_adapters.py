import json
import shutil

import numpy as np
import onnxruntime
import peft
import pytest
import tiny
import torch
import transformers

import workbench as wb

slow = pytest.mark.slow


@pytest.fixture
def base(tmp_path):
    return tiny.save(tiny.build("bert", transformers.AutoModel), tmp_path / "base")


def adapted(base, folder, added=(), auto=transformers.AutoModelForSequenceClassification, **options):
    """Save an adapter for three classes whose every trained tensor has moved, and return the unmerged model."""
    tokenizer = tiny.tokenizer()
    model = auto.from_pretrained(base, num_labels=3)
    if added:
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "SEQ_CLS"} | options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model, tokenizer


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {"added": ["<new>"]},
        pytest.param({"added": ["<new>"], "modules_to_save": ["word_embeddings"]}, marks=slow),
        pytest.param({"added": ["<new>"], "trainable_token_indices": [600]}, marks=slow),
        pytest.param({"use_dora": True}, marks=slow),
    ],
)
def test_an_adapter_keeps_its_head_and_its_added_tokens(open_bench, base, tmp_path, options):
    model, tokenizer = adapted(base, tmp_path / "adapter", **options)
    bench = open_bench(tmp_path / "adapter", max_rows=5)
    run = bench.run()
    assert (run.job.task, run.job.model.name) == ("text-classification", str(tmp_path / "adapter"))
    batch = transformers.AutoTokenizer.from_pretrained(run.folder)("a <new> film", return_tensors="np")
    found = onnxruntime.InferenceSession(run.folder / "model.onnx").run(None, dict(batch))[0]
    np.testing.assert_allclose(
        found, model(**tokenizer("a <new> film", return_tensors="pt")).logits.detach(), atol=1e-4
    )
    assert len(bench.predict(run, "a film")["run"]) == 3


@slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_adapter_beside_a_whole_model_is_not_ignored(open_bench, tmp_path, family):
    folder = tmp_path / "model"
    if family == "t5":
        model = tiny.writing("t5", folder)
    else:
        model = tiny.build("llama", transformers.AutoModelForCausalLM)
        tiny.save(model, folder)
    before = open_bench(folder, max_rows=3).run()
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder)
    bench = open_bench(folder, max_rows=3)
    after = bench.run()
    assert (after.ok, after.job.task) == (True, before.job.task)
    first, second = (np.load(run.folder / "cases.npz")["0/expected"] for run in (before, after))
    assert np.abs(first - second).max() > 0.1


def test_a_missing_or_mismatched_base_gets_its_cause(open_bench, base, tmp_path):
    adapter = tmp_path / "adapter"
    adapted(base, adapter)
    narrower = tiny.save(tiny.build("bert", transformers.AutoModel, hidden_size=32), tmp_path / "narrower")
    deeper = tiny.save(tiny.build("bert", transformers.AutoModel, num_hidden_layers=3), tmp_path / "deeper")
    shallower = tiny.save(tiny.build("bert", transformers.AutoModel, num_hidden_layers=1), tmp_path / "shallower")
    causes = {
        tmp_path / "gone": "needs its base model.*There is no folder",
        narrower: "does not fit.*size mismatch",
        deeper: "does not fit.*are missing",
        shallower: "does not fit.*have no place",
    }
    for place, cause in causes.items():
        edit(adapter, base_model_name_or_path=str(place))
        with pytest.raises(wb.WorkbenchError, match=cause):
            open_bench(adapter).run()


def test_what_would_be_random_or_cannot_be_merged_is_refused(open_bench, base, tmp_path):
    adapted(base, tmp_path / "headless", task_type=None)
    with pytest.raises(wb.WorkbenchError, match=r"classifier\.weight.*modules_to_save"):
        open_bench(tmp_path / "headless").run()

    adapted(base, tmp_path / "plain")
    adapted(base, tmp_path / "added", added=["<new>"])
    for file in (tmp_path / "added").glob("token*"):
        shutil.copy(file, tmp_path / "plain")
    with pytest.raises(wb.WorkbenchError, match="word_embeddings"):
        open_bench(tmp_path / "plain").run()

    prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    peft.get_peft_model(transformers.BertForSequenceClassification.from_pretrained(base), prompt).save_pretrained(
        tmp_path / "prompt"
    )
    with pytest.raises(wb.WorkbenchError, match="a learned prompt"):
        open_bench(tmp_path / "prompt").run()
