"""Samples as files. What the model should have been fed comes from Pillow, SciPy or the folder's own library."""

import shutil
import struct
import wave
import zlib

import numpy as np
import pytest
import tensorflow as tf
import timm
import torch
import transformers
from PIL import Image
from scipy.io import wavfile
from torchvision import transforms

from modelkiln.conversion.preprocessing import pictures as picture_samples
from tests.conversion.graphs import frozen
from tests.conversion.hub_folders import bert_folder, encoded, tokenizer
from tests.conversion.sample_files import assert_fed, picture_folder, rows_fed
from tests.onnx_models import saved
from tests.support import convert, noise
from tests.sweep_huggingface.tiny import tiny_model

IMAGENET = {"scale": "1/255", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture
def samples(tmp_path):
    (tmp_path / "samples").mkdir()
    return tmp_path / "samples"


def taking(tmp_path, *inputs):
    """An ONNX model that gives each input back as a real number, such as "float[N,4] x"."""
    names = [each.split()[1] for each in inputs]
    outputs = ", ".join(f"float[{each.split('[')[1]}_out" for each in inputs)
    casts = " ".join(f"{name}_out = Cast <to = 1> ({name})" for name in names)
    return saved(tmp_path, f"g ({', '.join(inputs)}) => ({outputs}) {{ {casts} }}")


def test_pictures_are_resized_cropped_and_scaled_as_the_option_says(tmp_path, samples):
    pictures = picture_folder(samples)
    steps = [transforms.Resize(20), transforms.ToTensor(), transforms.Normalize(IMAGENET["mean"], IMAGENET["std"])]
    whole = [transforms.Compose(steps)(picture).numpy() for picture in pictures]
    expected = [x[:, (x.shape[1] - 16) // 2 :, (x.shape[2] - 16) // 2 :][:, :16, :16] for x in whole]
    result = convert(taking(tmp_path, "float[N,3,16,16] x"), samples, preprocess={"resize": 20, **IMAGENET}).passed()
    assert_fed(result, "x", expected)
    assert result.report.validation.inputs == "samples"
    assert "4 pictures" in result.said


@pytest.mark.parametrize(
    ("spec", "preprocess", "expected"),
    [
        ("uint8[N,8,12,3] x", {}, lambda rgb, grey: rgb),
        ("uint8[8,12,3] x", {}, None),
        (
            "float[1,8,12,3] x",
            {"scale": 1, "channels": "BGR", "mean": [1, 2, 3]},
            lambda rgb, grey: rgb[..., ::-1] - [1.0, 2, 3],
        ),
        ("float[N,1,8,12] x", {"scale": "1/127.5", "mean": 1}, lambda rgb, grey: grey[None] / 127.5 - 1),
        ("float[N,8,12] x", {"scale": 0.5}, lambda rgb, grey: grey / 2),
        ("float[N,C,H,W] x", {"scale": 1, "resize": [8, 12], "layout": "nhwc"}, lambda rgb, grey: rgb * 1.0),
    ],
)
def test_the_inputs_shape_gives_a_pictures_size_layout_and_channels(tmp_path, samples, spec, preprocess, expected):
    pictures = picture_folder(samples, 2, "png")
    both = [
        [np.asarray(each.convert(mode).resize((12, 8), Image.BILINEAR)) for mode in ("RGB", "L")] for each in pictures
    ]
    result = convert(taking(tmp_path, spec), samples, preprocess=preprocess).passed()
    assert_fed(result, "x", [expected(*pair) for pair in both] if expected else both[0][0])


@pytest.mark.parametrize(
    ("spec", "preprocess", "code", "mention"),
    [
        ("float[N,3,8,8] x", {}, "needs_options", "how pixels are scaled"),
        ("float[N,3,8,8] x", {"mean": 0.5}, "needs_options", "how pixels are scaled"),
        ("int8[N,8,8,3] x", {}, "needs_options", "how pixels are scaled"),
        ("float[N,3,8,3] x", {"scale": 1}, "needs_options", "which axis has the channels"),
        ("float[N,3,8,8] x", {"scale": 255}, "invalid_options", "1/255"),
        ("float[N,3,8,8] x", {"scale": 1, "crop": 6}, "invalid_options", "does not fit"),
        ("float[N,1,8,8] x", IMAGENET, "invalid_options", "`mean` and `std`"),
        ("float[N,5,8,8] x", {"scale": 1}, "invalid_options", "one channel or three"),
        ("float[N,64] x", {}, "invalid_options", "they hold pictures"),
        ("float[N,3,8,8] x", {"scale": 1, "columns": "a"}, "invalid_options", "`preprocess.columns`"),
    ],
)
def test_what_is_not_known_about_pictures_is_asked_and_never_guessed(
    tmp_path, samples, spec, preprocess, code, mention
):
    picture_folder(samples, 1)
    refused = convert(taking(tmp_path, spec), samples, preprocess=preprocess).failed(code, mention)
    assert "suggested_options" not in refused.error.details


def test_preprocess_that_nothing_would_apply_is_refused(tmp_path):
    convert(taking(tmp_path, "float[N,3,8,8] x"), preprocess=IMAGENET).failed("invalid_options", "embed")


def test_a_zip_of_photographs_as_people_have_them_gives_the_same_samples_as_clean_files(tmp_path, samples):
    pixels, loose = np.random.default_rng(0).integers(0, 256, (5, 8, 12, 3), np.uint8), tmp_path / "loose"
    (loose / "cats").mkdir(parents=True)
    (loose / "__MACOSX").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6  # The camera was held upright.
    Image.fromarray(np.rot90(pixels[0])).save(loose / "cats" / "1.PNG", exif=turned)
    Image.fromarray(pixels[1]).convert("RGBA").save(loose / "1.png")
    Image.fromarray(pixels[2]).save(loose / "really a bitmap.jpg", "BMP")
    Image.fromarray(pixels[3, ..., 0]).save(loose / "größe.tif")
    for name in (".DS_Store", "__MACOSX/._1.png", "labels.csv", "README.md"):
        (loose / name).write_text("file,label")
    shutil.make_archive(samples / "photos", "zip", loose)
    result = convert(taking(tmp_path, "uint8[N,8,12,3] x"), samples).passed()
    assert_fed(result, "x", [*pixels[:3], pixels[3, ..., :1].repeat(3, -1)])
    assert "Took no samples from samples/README.md, samples/labels.csv." in result.said


def png_that_claims(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(b"")) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("write", "code", "mention"),
    [
        (lambda path: path.write_bytes(b""), "invalid_options", "it is empty"),
        (lambda path: path.write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0"), "invalid_options", "no picture"),
        (lambda path: path.write_bytes(path.with_name("0.jpg").read_bytes()[:900]), "invalid_options", "truncated"),
        (lambda path: Image.fromarray(np.full((8, 8), 999, np.uint16)).save(path), "invalid_options", "eight bits"),
        (lambda path: path.write_bytes(png_that_claims(9000)), "limit_exceeded", "pixels"),
        (lambda path: path.write_bytes(png_that_claims(90000)), "limit_exceeded", "pixels"),
        (lambda path: Image.new("RGB", (5000, 1)).save(path), "limit_exceeded", "64 to 1"),
    ],
)
def test_a_picture_that_cannot_be_used_is_named(tmp_path, samples, write, code, mention):
    picture_folder(samples, 1)
    write(samples / "odd.png")
    convert(taking(tmp_path, "uint8[N,8,8,3] x"), samples).failed(code, "odd.png", mention)


def test_more_pictures_than_fit_are_taken_from_all_over(tmp_path, samples, monkeypatch):
    for shade in range(12):
        Image.new("L", (4, 4), shade).save(samples / f"{shade}.png")
    monkeypatch.setattr(picture_samples, "MOST_TENSOR_BYTES", 3 * 4 * 4 * 4)
    result = convert(taking(tmp_path, "uint8[N,4,4] x"), samples).passed()
    assert "3 of the 12 pictures" in result.said
    assert_fed(result, "x", [np.full((4, 4), shade) for shade in (0, 4, 8)])


def test_files_that_are_no_samples_are_refused_by_name(tmp_path, samples):
    (samples / "song.mp3").write_bytes(b"ID3")
    convert(taking(tmp_path, "float[N,4] x"), samples).failed("invalid_options", "song.mp3", ".wav")


def test_several_files_of_arrays_are_joined_and_may_go_beside_pictures(tmp_path, samples):
    pictures, sizes = picture_folder(samples, 2), noise(2, 2)
    np.savez(samples / "a.npz", size=sizes[:1])
    np.save(samples / "size.npy", sizes[1:])
    result = convert(taking(tmp_path, "uint8[N,4,4,3] x", "float[N,2] size"), samples).passed()
    assert_fed(result, "size", sizes)
    assert_fed(result, "x", [each.resize((4, 4), Image.BILINEAR) for each in pictures])


def test_a_folders_own_processor_prepares_pictures_for_int8_under_any_name(tmp_path, samples):
    folder, pictures = tmp_path / "upload", picture_folder(samples, 3)
    tiny_model("ViTForImageClassification", num_hidden_layers=1, image_size=32, patch_size=16).save_pretrained(folder)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(folder)
    result = convert(folder, samples, precision="int8", target="cpu", rename_inputs=["photo"]).passed()
    assert_fed(result, "photo", processor(images=pictures, return_tensors="np")["pixel_values"])
    assert result.report.reduction.calibration_examples == 3


def test_timms_own_transform_prepares_pictures(tmp_path, samples):
    model, pictures = timm.create_model("test_resnet", num_classes=3).eval(), picture_folder(samples, 2)
    timm.models._hub.save_for_hf(model, tmp_path / "upload", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_fed(convert(tmp_path / "upload", samples).passed(), "pixel_values", map(transform, pictures))


def test_a_detectors_pictures_are_padded_under_its_mask(tmp_path, samples):
    pictures, folder = picture_folder(samples, 2), tmp_path / "upload"
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 40})
    processor.save_pretrained(folder)
    taking(folder, "float[N,3,H,W] pixel_values", "int64[N,H,W] pixel_mask")
    result = convert(folder, samples).passed()
    for name, expected in processor(images=pictures, return_tensors="pt").items():
        assert_fed(result, name, expected.numpy())


def test_lines_of_text_go_through_the_folders_tokenizer(tmp_path, samples):
    bert_folder(tmp_path / "upload")
    (samples / "lines.txt").write_bytes("\ufeffthe kilns. a b\r\n\r\nx y\r\n".encode())
    result = convert(tmp_path / "upload", samples).passed()
    for name, expected in encoded(["the kilns. a b", "x y"]).items():
        assert_fed(result, name, expected)


def test_an_onnx_model_gets_the_tokenizer_that_lies_beside_its_folder(tmp_path, samples):
    (tmp_path / "upload" / "onnx").mkdir(parents=True)
    taking(tmp_path / "upload" / "onnx", "int32[N,6] input_ids", "int32[N,6] token_type_ids")
    (samples / "pairs.csv").write_text('question,answer,label\n"a, b",c,1\nd e f g h,i j k,0\n')
    convert(tmp_path / "upload", samples, preprocess={"columns": "question"}).failed("missing_files", "tokenizer.json")
    tokenizer().save_pretrained(tmp_path / "upload")
    convert(tmp_path / "upload", samples).failed("needs_options", "question, answer, label")
    result = convert(tmp_path / "upload", samples, preprocess={"columns": ["question", "answer"]}).passed()
    expected = tokenizer()(["a, b", "d e f g h"], ["c", "i j k"], truncation=True, max_length=6, padding="max_length")
    for name in ("input_ids", "token_type_ids"):
        assert_fed(result, name, expected[name])


def test_a_model_that_takes_strings_gets_the_lines_themselves(tmp_path, samples):
    path = frozen(tmp_path, lambda x: tf.cast(tf.equal(x, "heiß"), tf.float32), None, dtype=tf.string)
    (samples / "lines.txt").write_text("heiß\nkalt", encoding="utf-8")
    assert_fed(convert(path, samples).passed(), "x:0", ["heiß", "kalt"])
    (samples / "lines.txt").write_text("heiß\nkalt", encoding="utf-16")
    convert(path, samples).failed("invalid_options", "lines.txt is not UTF-8")


def test_a_tables_columns_go_to_the_inputs_of_their_names(tmp_path, samples):
    rows = f"\ufeff,user, age,member,label\r\n0,{2**60 + 1},31.5,True,x\r\n1,7, 2e1,false,y\r\n\r\n"
    (samples / "rows.csv").write_bytes(rows.encode())
    result = convert(taking(tmp_path, "float[N,1] age", "int64[N] user", "bool[N] member"), samples).passed()
    for name, expected in {"age": [[31.5], [20.0]], "user": [2**60 + 1, 7], "member": [True, False]}.items():
        assert_fed(result, name, expected)


def test_one_input_takes_all_of_a_tables_columns_or_those_that_are_named(tmp_path, samples):
    (samples / "a.csv").write_text("p,q,label\n1,2,0\n")
    (samples / "b.tsv").write_text("q\tp\tlabel\n4\t3\t1\n")
    assert_fed(convert(taking(tmp_path, "float[N,3] x"), samples).passed(), "x", [[1.0, 2, 0], [3.0, 4, 1]])
    path = taking(tmp_path, "float[N,2] x")
    convert(path, samples).failed("needs_options", "takes 2 values", "p, q, label")
    convert(path, samples, preprocess={"columns": "q,pp"}).failed("invalid_options", "the nearest is 'p'")
    assert_fed(convert(path, samples, preprocess={"columns": "q,p"}).passed(), "x", [[2.0, 1], [4.0, 3]])


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("p;q\n1,5;2,5\n", "not separated by commas"),
        ("0.5,1.5\n1,2\n", "needs a header"),
        ("p,q\n", "needs a header"),
        ("p,q\n1,2\n3\n", "row 2 has 1 cells"),
        ("p,q\n1,2\n3,\n", "Row 2 of the samples has '' under 'q'"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(tmp_path, samples, text, mention):
    (samples / "rows.csv").write_text(text)
    convert(taking(tmp_path, "float[N,2] x"), samples).failed("invalid_options", mention)


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 220 * np.arange(int(rate * seconds)) / rate)


def test_sounds_are_brought_to_the_rate_of_the_folders_extractor(tmp_path, samples):
    folder, extractor = tmp_path / "upload", transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    extractor.save_pretrained(folder)
    taking(folder, "float[N,T] input_values")
    wavfile.write(samples / "stereo.WAV", 44100, np.stack([tone(44100)] * 2, 1).astype(np.float32))
    (expected,) = extractor(tone(8000), sampling_rate=8000, return_tensors="pt")["input_values"]
    row = torch.from_numpy(rows_fed(convert(folder, samples).passed(), "input_values")[0])
    torch.testing.assert_close(row[20:-20], expected[20:-20], atol=5e-3, rtol=0)  # A filter rings at the ends.


@pytest.mark.parametrize(
    ("inputs", "preprocess", "unused"),
    [
        (["float[N,T] input_values"], {"sampling_rate": 8000}, None),
        (["float[N,T] input_values"], {"sampling_rate": 16000}, "sampling_rate"),
        (["float[N,T] input_values"], {"scale": 32768}, "scale"),
        (["float[N,T] input_values"], {"columns": ["p"]}, "columns"),
        (["int64[N] p", "int64[N] q"], {"columns": ["p", "q"]}, None),
        (["int64[N] p", "int64[N] q"], {"columns": ["label"]}, "columns"),
    ],
)
def test_a_key_of_preprocess_that_takes_no_effect_gets_a_warning(tmp_path, samples, inputs, preprocess, unused):
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(folder := tmp_path / "upload")
    taking(folder, *inputs)
    wavfile.write(samples / "tone.wav", 8000, tone(8000).astype(np.float32))
    (samples / "rows.csv").write_text("p,q,label\n1,2,0\n3,4,1\n")
    warnings = convert(folder, samples, preprocess=preprocess).passed().report.warnings
    named = [warning.split("`")[1] for warning in warnings if warning.startswith("Did not apply")]
    assert named == [f"preprocess.{unused}"] * bool(unused)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_waveform_of_any_depth_is_cut_into_stretches_once_its_scale_is_known(tmp_path, samples, width):
    whole = np.rint(tone(8000, 0.03) * 2 ** (8 * width - 1)).astype("<i8") + 128 * (width == 1)
    with wave.open(str(samples / "tone.wav"), "wb") as file:
        file.setparams((1, width, 8000, 0, "NONE", ""))
        file.writeframes(whole.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    path = taking(tmp_path, "float[N,100,1] x")
    convert(path, samples).failed("needs_options", "how sound is scaled")
    result = convert(path, samples, preprocess={"scale": 1}).passed()
    assert_fed(result, "x", tone(8000, 0.025).reshape(2, 100, 1), 2.0 ** (1 - 8 * width) + 1e-6)


def test_sounds_of_unlike_rates_and_broken_ones_are_not_guessed_at(tmp_path, samples):
    path = taking(tmp_path, "int16[N,T] x")
    for rate in (8000, 16000):
        wavfile.write(samples / f"{rate}.wav", rate, tone(rate))
    convert(path, samples).failed("needs_options", "sampling_rate")
    result = convert(path, samples, preprocess={"sampling_rate": 8000}).passed()
    assert_fed(result, "x", [2**15 * tone(8000)], 1)
    (samples / "8000.wav").write_bytes(b"RIFF\x24")
    convert(path, samples).failed("invalid_options", "8000.wav", "WAV")
