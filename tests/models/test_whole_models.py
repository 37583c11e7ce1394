"""Speech and detection models, from their raw input to their result, as one partition."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image

from support import TOLERANCE, assert_matches, exported_bytes, quick, to_numpy
from vkdelegate.runtime import load
from vkdelegate.serialization.pte import ProgramFile


def check_whole(make_model, *runs, dynamic=None, precision="fp32"):
    """The runs follow each other, with whatever state the model keeps."""
    torch.manual_seed(0)
    model = make_model().eval()
    data = exported_bytes(model, *runs[0], dynamic=dynamic, precision=precision)
    method = ProgramFile(data).methods["forward"]
    assert len(method.calls) == 1 and not method.foreign
    with load(data) as program, torch.no_grad():
        for inputs in runs:
            assert_matches(program.run(*map(to_numpy, inputs)), model(*inputs), TOLERANCE[precision])


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
        self.encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(
            hf.WhisperConfig(max_source_positions=25, **sizes)
        )
        self.register_buffer("filters", torch.tensor(hf.WhisperFeatureExtractor().mel_filters.T).float())

    def forward(self, samples):
        power = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(levels, levels.max() - 8) + 4) / 4).last_hidden_state


@pytest.mark.parametrize("precision", quick(["fp32", "fp16"], "fp16"))
def test_log_mel_and_whisper_s_encoder_from_samples(precision):
    """Quiet sound has a power below what half can hold."""
    check_whole(Listener, (torch.randn(1, 8000) * 0.1,), (torch.randn(1, 8000) * 1e-4,), precision=precision)


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(20, 32, 7, padding=3), nn.GELU(), nn.Conv1d(32, 130, 1))
        self.register_buffer("window", torch.hann_window(128))

    def forward(self, mel):
        level, phase = self.layers(mel).chunk(2, 1)
        return torch.istft(level.exp().clip(max=100) * (phase.cos() + 1j * phase.sin()), 128, 32, window=self.window)


def test_a_vocoder_that_ends_in_istft():
    runs = [(torch.randn(1, 20, frames),) for frames in (9, 3, 60)]
    check_whole(Vocoder, *runs, dynamic=({2: Dim("frames", min=3, max=60)},))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 7, 3, padding=1))

    def forward(self, image, least_score):
        cells = self.layers(image)[0].flatten(1).T * 4
        boxes = clip_boxes_to_image(box_convert(cells[:, :4].sigmoid() * 32, "cxcywh", "xyxy"), (32, 32))
        scores, classes = cells[:, 4:].sigmoid().max(1)
        (likely,) = torch.where(scores > least_score)
        kept = likely[batched_nms(boxes[likely], scores[likely], classes[likely], 0.45)[:20]]
        return boxes[kept], scores[kept], classes[kept]


def test_a_detector_with_its_score_filter_and_nms():
    check_whole(Detector, *((torch.randn(1, 3, 32, 32), torch.tensor(least)) for least in (0.6, 0.0, 1.0, 0.8)))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.LSTM(12, 24, 2, batch_first=True), nn.Linear(24, 5)
        self.register_buffer("hidden", torch.zeros(2, 1, 24))
        self.register_buffer("cell", torch.zeros(2, 1, 24))

    def forward(self, chunk):
        outputs, (hidden, cell) = self.recurrent(chunk, (self.hidden, self.cell))
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return self.head(outputs)


def test_a_streaming_recurrent_model_with_state():
    runs = [(torch.randn(1, frames, 12),) for frames in (4, 1, 16, 7)]
    check_whole(Streaming, *runs, dynamic=({1: Dim("frames", min=1, max=16)},))
