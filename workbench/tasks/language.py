"""Language models: the words behind masks, and each next token."""

import shutil
from pathlib import Path

from workbench.checkpoints import Config, Original
from workbench.core import Finding, Source
from workbench.inputs.language import MaskedText, TextToContinue
from workbench.scoring.language import MaskedTokens, NextTokens
from workbench.tasks.head import Head
from workbench.tasks.task import Clients, Task

SAFE_SPARSITY = {"structured": 0.02, "magnitude": 0.1, "block": 0.02}


class Vocabulary(Head):
    predicts_tokens = True


class NextToken(Vocabulary):
    writes_text = True

    def suits(self, config: Config) -> bool:
        """An encoder would see the token that it is to predict."""
        return bool(config.get("is_decoder")) or not FILL_MASK.head.recognises(config)

    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        settings = model.folder / "generation_config.json"
        if settings.exists():
            shutil.copyfile(settings, files / settings.name)
        return super().write_files(model, original, files)


FILL_MASK = Task(
    name="fill-mask",
    aliases=("masked-lm", "mlm"),
    reader=MaskedText(),
    head=Vocabulary("AutoModelForMaskedLM", ("ForMaskedLM",), per_token=True),
    scorer=MaskedTokens(),
    safe_sparsity=SAFE_SPARSITY,
    clients=Clients(
        "fill-mask",
        optimum=("MaskedLM", "fill-mask", 'f"The soup needs {ask.tokenizer.mask_token}."'),
        javascript="`The soup needs ${ask.tokenizer.mask_token}.`",
    ),
)
TEXT_GENERATION = Task(
    name="text-generation",
    aliases=("causal-lm", "causal-language-model", "language-modeling", "clm"),
    reader=TextToContinue(),
    head=NextToken("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"), per_token=True),
    scorer=NextTokens(),
    safe_sparsity=SAFE_SPARSITY,
    clients=Clients(
        "text-generation", optimum=("CausalLM", "text-generation", '"Once upon a time", max_new_tokens=20')
    ),
)
