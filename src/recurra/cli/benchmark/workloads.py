"""What `recurra bench` can time: one description of a job, and the named suites of them."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from recurra import cells
from recurra.stack.spec import Spec


class Task(StrEnum):
    INFER = "infer"  # a whole sequence
    STREAM = "stream"  # one frame a call, with the state carried over
    TRAIN = "train"  # forward, then the gradients of the input and of all weights
    DROP_IN = "drop-in"  # inference through a PyTorch layer
    WHOLE_STEP = "whole-step"  # embedding, the layer, linear, loss and Adam, in PyTorch


class CellName(StrEnum):
    RNN = "rnn"
    GRU = "gru"
    LSTM = "lstm"
    LAYERNORM_LSTM = "layernorm-lstm"


RNN, GRU, LSTM, LAYERNORM_LSTM = CellName
_CELLS = {
    RNN: cells.RNN(),
    GRU: cells.GRU(),
    LSTM: cells.LSTM(),
    LAYERNORM_LSTM: cells.LayerNormLSTM(),
}


@dataclass(frozen=True)
class Workload:
    name: str
    cell: CellName
    input_size: int
    hidden_size: int
    steps: int
    batch: int
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False  # the rows' lengths are spread from a sixth of `steps` to all of them
    task: Task = Task.INFER
    weight_dtype: str | None = None

    def __post_init__(self) -> None:
        if self.task is Task.STREAM and (self.steps > 1 or self.bidirectional or self.ragged):
            raise ValueError("a stream takes one step a call, in one direction, and is not ragged")
        if self.weight_dtype and self.task not in (Task.INFER, Task.STREAM):
            raise ValueError("a weight dtype is only for the infer and stream tasks")
        if self.task is Task.WHOLE_STEP and self.ragged:
            raise ValueError("the whole-step task is not ragged")

    @property
    def spec(self) -> Spec:
        direction = "bidirectional" if self.bidirectional else "forward"
        sizes = self.input_size, self.hidden_size, self.layers
        return Spec(_CELLS[self.cell], *sizes, direction=direction)

    @property
    def stock(self) -> bool:
        """Whether PyTorch and ONNX have this cell built in."""
        return self.cell is not LAYERNORM_LSTM

    @property
    def shape(self) -> str:
        layers = f"{self.layers}x " if self.layers > 1 else ""
        cell = "bi-" * self.bidirectional + self.cell.replace("layernorm", "ln")
        return f"{layers}{cell} {self.input_size}>{self.hidden_size}, {self.steps}x{self.batch}"


def _suite(task: Task, *workloads: Workload, **changes: Any) -> list[Workload]:
    return [replace(workload, task=task, **changes) for workload in workloads]


_POLICY = Workload("robot policy", LSTM, 47, 64, 1, 1)
_PHONEMES = Workload("phoneme decoder", GRU, 256, 256, 1, 1)
_SPEAKER = Workload("speaker encoder", LSTM, 40, 256, 160, 1, layers=3)
_FORECASTER = Workload("forecaster", LSTM, 32, 64, 96, 64, layers=2)
_KEYWORDS = Workload("keyword spotter", GRU, 40, 128, 100, 32)
_BANDS = Workload("denoiser bands", GRU, 8, 8, 251, 33)
_DENOISER = Workload("denoiser", GRU, 256, 256, 100, 1, layers=2)
_TEXT_LINE = Workload("text line", LSTM, 512, 512, 24, 1, bidirectional=True)
_LARGE = Workload("DeepBench", LSTM, 512, 512, 25, 32)
_TEXTS = (
    Workload("tagger", LSTM, 100, 128, 60, 32, layers=2, bidirectional=True),
    Workload("click sessions", GRU, 64, 100, 50, 128),
    Workload("character encoder", LSTM, 25, 25, 16, 200, bidirectional=True),
)

SUITES = {
    "stream": _suite(
        Task.STREAM,
        Workload("voice activity", LSTM, 128, 128, 1, 1),
        Workload("denoiser", LSTM, 257, 128, 1, 1, layers=2),
        _POLICY,
        _PHONEMES,
        replace(_BANDS, steps=1),
        Workload("guitar amplifier", LSTM, 1, 20, 1, 1),
    ),
    "sequence": _suite(
        Task.INFER,
        _SPEAKER,
        _DENOISER,
        _TEXT_LINE,
        Workload("frequency pass", GRU, 8, 4, 33, 1, bidirectional=True),
        Workload("sensor window", LSTM, 64, 64, 100, 1),
        Workload("DeepBench", LSTM, 512, 512, 25, 4),
        Workload("DeepBench", RNN, 64, 64, 96, 1),
    ),
    "batch": _suite(
        Task.INFER,
        _FORECASTER,
        _KEYWORDS,
        Workload("frequency pass", GRU, 8, 4, 33, 251, bidirectional=True),
        replace(_POLICY, batch=4096),
        Workload("DeepBench", LSTM, 256, 256, 150, 16),
        _LARGE,
    ),
    "ragged": _suite(
        Task.INFER,
        *_TEXTS,
        Workload("utterances", GRU, 80, 256, 200, 8, bidirectional=True),
        ragged=True,
    ),
    "train": _suite(
        Task.TRAIN,
        _FORECASTER,
        _KEYWORDS,
        Workload("long signal", GRU, 16, 32, 500, 4),
        _BANDS,
        Workload("language model", LSTM, 256, 256, 50, 32),
        Workload("plain RNN", RNN, 128, 128, 100, 16),
    ),
    "train-ragged": _suite(Task.TRAIN, *_TEXTS, ragged=True),
    "drop-in": _suite(Task.DROP_IN, _POLICY, _PHONEMES, _SPEAKER, _BANDS, _FORECASTER),
    "float16": _suite(
        Task.INFER,
        _SPEAKER,
        _DENOISER,
        Workload("DeepBench", LSTM, 1024, 1024, 25, 1),
        weight_dtype="float16",
    ),
    "int8": _suite(Task.INFER, _SPEAKER, _DENOISER, _TEXT_LINE, _LARGE, weight_dtype="int8"),
    "custom-cell": _suite(
        Task.TRAIN, *(Workload("own cell", LAYERNORM_LSTM, n, n, 100, 32) for n in (64, 128, 256))
    ),
    "whole-step": _suite(Task.WHOLE_STEP, Workload("character model", GRU, 96, 96, 100, 32)),
}
