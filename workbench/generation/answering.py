"""Writes answers with an encoder-decoder's three graphs. It needs only NumPy and ONNX Runtime.

Each step takes the likeliest token, after the rules of generation_config.json have ruled some out.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

FILES = ("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")
NO_TOKEN = -1
Arrays = dict[str, np.ndarray]
Settings = dict[str, Any]


class Graph:
    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Each graph has threads of its own, which would go on spinning while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs = [x.name for x in self.session.get_inputs()]
        self.outputs = [x.name for x in self.session.get_outputs()]
        self.kept_as = [name.replace("present", "past_key_values") for name in self.outputs]

    def __call__(self, known: Arrays) -> Arrays:
        """Return the outputs. The keys and values have the names by which the next step takes them."""
        results = self.session.run(self.outputs, {name: known[name] for name in self.inputs})
        return dict(zip(self.kept_as, results, strict=True))


class Answerer:
    def __init__(self, folder: Path, threads: int = 0) -> None:
        self.encoder, self.first_step, self.later_step = (Graph(folder / name, threads) for name in FILES)
        self.settings = json.loads((folder / "generation_config.json").read_bytes())

    def encode(self, batch: Arrays) -> Arrays:
        """Return what the decoder starts from."""
        known = {"encoder_hidden_states": self.encoder(batch)["last_hidden_state"]}
        if "attention_mask" in batch:
            known["encoder_attention_mask"] = batch["attention_mask"]
        return known

    def read(self, known: Arrays, ids: np.ndarray) -> np.ndarray:
        """Give the decoder its next tokens, and return the logits after each. The cache in `known` grows."""
        step = self.later_step if "logits" in known else self.first_step
        known["input_ids"] = ids
        known |= step(known)
        return known["logits"]

    def write(self, batch: Arrays, **changes: Any) -> np.ndarray:
        """Return the tokens of each row's answer, and NO_TOKEN after its end. `changes` override the settings."""
        settings = self.settings | changes
        known = self.encode(batch)
        tokens, logits = self._begin(known, settings)
        opening = tokens.shape[1]
        longest = opening + settings["max_new_tokens"] if "max_new_tokens" in settings else settings["max_length"]
        ends = np.atleast_1d(settings.get("eos_token_id", []))
        has_ended = np.zeros(len(tokens), bool)
        answer = []
        while True:
            chosen = apply_rules(logits, tokens, opening, longest, settings).argmax(-1)
            has_ended |= (chosen[:, None] == ends).any(-1)
            answer.append(np.where(has_ended, NO_TOKEN, chosen))
            tokens = np.column_stack([tokens, chosen])
            if has_ended.all() or tokens.shape[1] >= longest:
                return np.column_stack(answer)
            logits = self.read(known, chosen[:, None])[:, -1]

    def _begin(self, known: Arrays, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        """Read the tokens that every answer opens with. Return them, and the logits after the last."""
        rows = len(known["encoder_hidden_states"])
        start = np.full((rows, 1), settings["decoder_start_token_id"], np.int64)
        logits = self.read(known, start)[:, -1]
        columns = []
        for token in whisper_opening(settings):
            if token is None:  # the language, which the model tells from the recording
                languages = np.array(list(settings["lang_to_id"].values()), np.int64)
                columns.append(languages[logits[:, languages].argmax(-1)])
            else:
                columns.append(np.full(rows, token, np.int64))
        if columns:
            logits = self.read(known, np.column_stack(columns))[:, -1]
        return np.column_stack([start, *columns]), logits


def whisper_opening(settings: Settings) -> list[int | None]:
    """Return what follows Whisper's start token: the language, the task, and the token that asks for no timestamps."""
    language = settings.get("language")
    task = settings.get("task") or ("transcribe" if language else None)
    if task:
        opening = [settings["lang_to_id"].get(language), settings["task_to_id"][task]]
    elif "no_timestamps_token_id" in settings:
        opening = [token for _, token in settings.get("forced_decoder_ids") or ()]
        if not opening and "lang_to_id" in settings:
            opening = [None]
    else:
        return []
    no_timestamps = settings["no_timestamps_token_id"]
    return opening if no_timestamps in opening else [*opening, no_timestamps]


def apply_rules(logits: np.ndarray, tokens: np.ndarray, opening: int, longest: int, settings: Settings) -> np.ndarray:
    """Change the logits of the next token in place, given the tokens so far, of which `opening` were not chosen."""
    length = tokens.shape[1]
    ends = np.atleast_1d(settings.get("eos_token_id", [])).tolist()
    penalty = settings.get("repetition_penalty", 1)
    size = settings.get("no_repeat_ngram_size", 0)
    for row, written in zip(logits, tokens.tolist(), strict=True):
        if penalty != 1:
            row[written] = np.where(row[written] < 0, row[written] * penalty, row[written] / penalty)
        phrases = [written[start : start + size] for start in range(length - size + 1)] if size else []
        phrases += [phrase for phrase in settings.get("bad_words_ids", ()) if phrase not in ([end] for end in ends)]
        for *beginning, last in phrases:
            if written[length - len(beginning) :] == beginning:
                row[last] = -np.inf

    shortest = opening + settings["min_new_tokens"] if "min_new_tokens" in settings else settings.get("min_length", 0)
    if length < shortest:
        logits[:, ends] = -np.inf
    for name, position in (("forced_bos_token_id", 1), ("forced_eos_token_id", longest - 1)):
        if name in settings and length == position:
            logits[:] = -np.inf
            logits[:, settings[name]] = 0
    logits[:, settings.get("suppress_tokens", [])] = -np.inf
    first_free = 2 if opening == 1 and "forced_bos_token_id" in settings else opening
    if length == first_free:
        logits[:, settings.get("begin_suppress_tokens", [])] = -np.inf
    return logits
