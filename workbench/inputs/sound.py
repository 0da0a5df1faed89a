"""A recording of speech, read with the model's own feature extractor."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench.checkpoints import Config, Original, read_config
from workbench.core import Examples, Fault, Finding, Source, WorkbenchError, report
from workbench.inputs.batches import DECODER_IDS, Axes, Batch, Runner
from workbench.inputs.pictures import BUNDLED, PROCESSOR
from workbench.inputs.reader import Answer, Encoding, Media, Question, Reader, Unreadable, write_config
from workbench.inputs.samples import Samples
from workbench.inputs.source_text import ANSWER_AXES
from workbench.inputs.text import FILLER
from workbench.read_input import read_sound, sound_features, sound_windows

FEATURES = "input_features"
LONGEST_MINUTES = 60
ANSWER_LENGTH = 32
LENGTH_PER_WINDOW = 200
"""Calibration takes one window for so much length, since the frames of one recording are much alike."""
Files = Iterator[tuple[str, bytes]]


@dataclass(frozen=True)
class Windows(Samples):
    """A spectrogram for each window of each recording."""

    recordings: Sequence[int] = ()
    """For each window, the number of its recording."""
    stand_in: Sequence[int] = ()
    """The tokens of a sentence, which stand in for every answer."""
    unit = "sound features"

    @property
    def axes(self) -> Axes:
        return super().axes | {DECODER_IDS: ANSWER_AXES}

    @property
    def lengths(self) -> list[int]:
        (_, frames), _ = self.kinds[FEATURES]
        return [frames] * self.count

    def key(self, index: int) -> int:
        return self.recordings[index]

    def batch(self, indices: Sequence[int]) -> Batch:
        return super().batch(indices) | {DECODER_IDS: np.array([self.stand_in] * len(indices), np.int64)}

    def _short(self, rows: Sequence[int], tokens: int) -> Batch:
        return replace(self, stand_in=self.stand_in[:tokens]).batch([row % self.count for row in rows])

    def example(self) -> Batch:
        return self._short([0, 1], 4)

    def probes(self) -> list[Batch]:
        """Every window has one length, so only the rows and the length of the answer vary."""
        return [self.example(), self._short([2], 13), self._short([3, 4, 5], ANSWER_LENGTH)]

    def head(self, amount: int) -> Self:
        return replace(self, count=min(self.count, math.ceil(amount / LENGTH_PER_WINDOW)))


def require_libraries() -> None:
    if not (find_spec("soundfile") and find_spec("soxr")):
        raise WorkbenchError(
            'Reading sound needs the extra "audio". In the workbench\'s folder, run pip install -e ".[audio]".'
        )


def _load_extractor(model: Source) -> Any:
    import transformers

    require_libraries()
    try:
        return transformers.AutoFeatureExtractor.from_pretrained(model.tokenizer_folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        fix = f"Save its {PROCESSOR} in the folder, or name the base model with tokenizer=."
        raise Fault("config-mismatch", f"The feature extractor does not load: {error}", fix, model.name) from error


class Speech(Reader):
    inputs = Windows
    prompts = ("Recording", "")
    example = (str(BUNDLED / "speech-evaluation" / "1.mp3"), "")
    folder = "sound"
    media = Media("recording", re.compile(r"\.(wav|flac|mp3|ogg|opus|aiff?)$", re.I), "WAV, FLAC or MP3")
    most_rows = 500
    trial_rows = 60

    def takes(self, config: Config) -> bool:
        return config.get("model_type") == "whisper"

    def check_file(self, name: str, content: bytes) -> None:
        require_libraries()
        import soundfile

        try:
            about = soundfile.info(io.BytesIO(content))
            if about.duration > 60 * LONGEST_MINUTES:
                raise WorkbenchError(f"{name} is longer than {LONGEST_MINUTES} minutes. Divide it, or leave it out.")
            samples = read_sound(io.BytesIO(content), about.samplerate)
        except soundfile.SoundFileError:
            raise Unreadable(f"{name} cannot be read as sound. Save it again as {self.media.formats}.") from None
        if not (samples.size and np.isfinite(samples).all()):
            raise Unreadable(f"{name} holds no sound that can be read.")

    def _windows(self, model: Source, files: Files, again: Files) -> Windows:
        """The files are gone through twice, to count the windows and then to write them one at a time."""
        from workbench.inputs.tokenizing import load_tokenizer

        extractor = _load_extractor(model)
        rate = extractor.sampling_rate
        recordings = []
        for number, (_, content) in enumerate(files):
            windows = sound_windows(read_sound(io.BytesIO(content), rate), rate, extractor.n_samples)
            recordings += [number] * len(windows)

        def spectrograms() -> Iterator[Batch]:
            for name, content in again:
                report(name)
                for features in sound_features(io.BytesIO(content), extractor):
                    yield {FEATURES: features}

        longest = min(ANSWER_LENGTH, read_config(model.folder).get("max_target_positions", ANSWER_LENGTH))
        stand_in = load_tokenizer(model)(FILLER)["input_ids"][:longest]
        return replace(Windows.of(spectrograms(), len(recordings)), recordings=recordings, stand_in=stand_in)

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        windows = self._windows(model, examples.files(), examples.files())
        divided = int((np.bincount(windows.recordings) > 1).sum())
        if not divided:
            return windows, []
        message = f"{divided:,} of the recordings are longer than the model hears at once. "
        message += "Each was divided at its pauses, and the texts of its pieces were joined."
        return windows, [Finding.info("data", message)]

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        from workbench.inputs.tokenizing import save_whole_tokenizer

        write_config(model, files)
        _load_extractor(model).save_pretrained(files)
        save_whole_tokenizer(model, files)
        bundled = [(path.name, path.read_bytes()) for path in sorted(BUNDLED.glob("speech-calibration/*.mp3"))]
        return self._windows(model, iter(bundled), iter(bundled)), []

    def ask(self, run: Runner, model: Source, auto_class: str, question: Question) -> list[Answer]:
        path = Path(question.asked.texts[0])
        self.check_file(path.name, path.read_bytes())
        return [Answer(run({FEATURES: window[None]})[0]) for window in sound_features(path, _load_extractor(model))]
