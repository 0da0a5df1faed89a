"""Encoder-decoders, which answer a text or a recording by writing. Their parts are those that Optimum loads."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoints import Original
from workbench.core import Finding, Source
from workbench.inputs import DECODER_IDS, MASK
from workbench.inputs.sound import FEATURES, Speech
from workbench.inputs.source_text import SourceText
from workbench.scoring import Tensor
from workbench.scoring.written import Texts, Transcripts
from workbench.tasks.head import Cut, Head
from workbench.tasks.task import Clients, Sample, Task

ENCODED = "encoder_last_hidden_state"
SETTINGS = "generation_config.json"
KINDS = ("key", "value")
NOT_APPLIED = {
    "num_beams": 1, "do_sample": False, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0,
    "sequence_bias": None, "exponential_decay_length_penalty": None, "guidance_scale": None, "stop_strings": None,
    "watermarking_config": None, "return_timestamps": False,
}  # fmt: skip
"""The generation settings that the workbench's own loop lacks, each with the value that turns it off."""


class CacheNames(NamedTuple):
    """The names in the whole graph of one layer's keys, or of its values."""

    before: str
    """The decoder's own, of earlier steps. In the whole graph this is empty."""
    after: str
    """The same, with those of the present step."""
    encoder: str
    """Those that are made of the encoder's output, once for the whole answer."""

    @classmethod
    def of(cls, layer: int, kind: str) -> "CacheNames":
        return cls(*(f"cache.{layer}.{part}.{kind}" for part in cls._fields))


class Writing(Head):
    predicts_tokens = True
    writes_answers = True
    has_parts = True

    def further_outputs(self, result: Any) -> dict[str, Tensor]:
        """Return the encoder's output, and the cache if the model has been made to give it by name."""
        return {name: tensor for name, tensor in result.items() if name == ENCODED or name.startswith("cache.")}

    def cuts(self, tensors: list[str]) -> list[Cut]:
        source = {name: name for name in ("input_ids", MASK, FEATURES)}
        step = {DECODER_IDS: "input_ids", MASK: "encoder_attention_mask", ENCODED: "encoder_hidden_states"}
        past = {}
        first = {self.output: self.output}
        later = {self.output: self.output}
        layers = sum(bool(re.fullmatch(r"cache\.\d+\.after\.key", name)) for name in tensors)
        for layer in range(layers):
            for kind in KINDS:
                names = CacheNames.of(layer, kind)
                past[names.before] = f"past_key_values.{layer}.decoder.{kind}"
                first[names.after] = f"present.{layer}.decoder.{kind}"
                later[names.after] = first[names.after]
            for kind in KINDS:
                names = CacheNames.of(layer, kind)
                past[names.encoder] = f"past_key_values.{layer}.encoder.{kind}"
                first[names.encoder] = f"present.{layer}.encoder.{kind}"
        return [
            Cut("encoder", "encoder_model.onnx", source, {ENCODED: "last_hidden_state"}),
            Cut("decoder's first step", "decoder_model.onnx", step, first),
            Cut("decoder's later step", "decoder_with_past_model.onnx", step | past, later),
        ]

    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        settings = original.generation_settings()
        (files / SETTINGS).write_text(json.dumps(settings, indent=2))
        skipped = [f"{name}={settings[name]}" for name, off in NOT_APPLIED.items() if settings.get(name, off) != off]
        if not skipped:
            return []
        message = f"The checkpoint asks for {', '.join(skipped)}, which is not applied here or by the saved script. "
        message += "Both models are scored on the likeliest token at each step."
        return [Finding.info("generation-settings", message, "Optimum's generate() applies every setting.")]


NO_LABELS = frozenset({"no model's label"})
TEXT_TO_TEXT = Task(
    name="text-to-text",
    aliases=("translation", "summarization", "text2text-generation", "seq2seq"),
    reader=SourceText(),
    head=Writing("AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel"), also_gives=(ENCODED,)),
    scorer=Texts(),
    sample=Sample("sentences-evaluation.txt", "sentences-calibration.txt", NO_LABELS),
    clients=Clients("text2text-generation", optimum=("Seq2SeqLM", "text2text-generation", '"The garden is open."')),
)
SPEECH_TO_TEXT = Task(
    name="speech-to-text",
    aliases=("automatic-speech-recognition", "asr"),
    reader=Speech(),
    head=Writing("AutoModelForSpeechSeq2Seq", ("ForConditionalGeneration",), also_gives=(ENCODED,)),
    scorer=Transcripts(),
    sample=Sample("speech-evaluation", "speech-calibration"),
    clients=Clients("automatic-speech-recognition", optimum=("SpeechSeq2Seq", "automatic-speech-recognition", "sound")),
)
