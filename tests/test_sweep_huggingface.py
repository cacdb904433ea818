"""The quick part of the Hugging Face sweep: one architecture for each kind of input and head."""

import pytest

from tests.sweep_huggingface.judge import RIGHT, judge

QUICK = """
    BertForMultipleChoice DistilBertForQuestionAnswering ModernBertForMaskedLM ResNetBackbone DetrForObjectDetection
    Wav2Vec2ForSequenceClassification WhisperForAudioClassification test_vit
"""


@pytest.mark.parametrize("name", QUICK.split())
def test_the_architecture_is_right(name, tmp_path):
    outcome, said = judge(name, tmp_path / "folder")
    assert outcome == RIGHT, said
