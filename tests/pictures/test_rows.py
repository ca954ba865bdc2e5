"""Pictures as rows give them, and as people save them."""

import base64
import http.server
import io
import json
import pickle
import struct
import threading
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps
from transformers import AutoTokenizer

from tests.pictures.families import PICTURE_TOKEN, noise
from verl_lite import DataError
from verl_lite.batch import Batch
from verl_lite.batch.batch import media_column
from verl_lite.cli.main import main
from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.data.processor import Processor
from verl_lite.data.prompts import load_prompts
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.reward.scorers import compute_score
from verl_lite.utils.pictures import Picture, bytes_of_image

PNG = bytes_of_image(noise(0))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
UNPLACED = [
    ["a.png"],
    "a.png",
    URL,
    URL.partition(",")[2],
    "http://127.0.0.1/a.png?w=1",
    "{'bytes': b'a'}",
]
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def tools(vision_model):
    folder = vision_model("Qwen2.5-VL")
    return AutoTokenizer.from_pretrained(folder), Processor(str(folder), {})


@pytest.fixture
def load(tools, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)

    def save_and_load(rows, name="rows.jsonl", **keys):
        path = tmp_path / name
        if isinstance(rows, str):
            path.write_text(rows)
        elif rows and name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif rows:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = DataConfig(use_images=True, **keys)
        return load_prompts(read_files([str(path)], config), config, PromptEncoder(tools[0], config, tools[1]))

    return save_and_load


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def saved(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("rows.jsonl", [{"prompt": "<image>What?", "Image": "a.png"}]),
        ("rows.jsonl", [{"prompt": "<image>What?", "images": [{"image": "a.png"}]}]),
        ("rows.jsonl", [{"prompt": "<image>What?", "images": [URL]}]),
        ("rows.jsonl", [{"prompt": said({"type": "image"}, TEXT), "images": ["a.png"]}]),
        ("rows.jsonl", [{"prompt": said({"type": "image"}, TEXT), "image": "a.png"}]),
        ("rows.jsonl", [{"prompt": said({"type": "image", "path": "a.png"}, TEXT)}]),
        ("rows.jsonl", [{"prompt": said({"type": "image_url", "image_url": {"url": URL}}, TEXT)}]),
        ("rows.parquet", [{"prompt": "<image>What?", "images": [PNG]}]),
        ("rows.parquet", [{"prompt": said({"type": "image"}, TEXT), "images": [{"bytes": PNG, "path": "gone.png"}]}]),
        ("rows.csv", "prompt,images\n<image>What?,a.png\n"),
        ("rows.csv", "prompt,images\n<image>What?,['a.png']\n"),
        ("rows.csv", "prompt,image\n<image>What?,\"{'bytes': None, 'path': 'a.png'}\"\n"),
        ("rows.jsonl", [{"prompt": "<image>What?", "images": '[{"bytes": null, "path": "a.png"}]'}]),
    ],
)
def test_every_form_gives_the_same_prompt(name, rows, load):
    expected = load([{"prompt": "<image>What?", "images": ["a.png"]}], "plain.jsonl")
    prompts = load(rows, name)
    assert prompts.fingerprint == expected.fingerprint and prompts[0].media[0].picture.data() == PNG
    assert len(pickle.dumps((prompts[0].columns, prompts[0].extra_info, prompts[0].messages))) < 1000 < len(PNG)


def test_an_image_column_of_datasets(load, tmp_path):
    import datasets

    datasets.Dataset.from_dict({"prompt": ["<image>What?"], "image": [noise(0)]}).to_parquet(tmp_path / "d.parquet")
    assert load(None, "d.parquet")[0].media[0].picture.open().tobytes() == noise(0).tobytes()


def test_a_picture_as_people_save_it_is_read_as_it_looks():
    upright = Image.linear_gradient("L").resize((64, 32)).convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6
    grey = np.asarray(upright.convert("L"))
    on_nothing = Image.fromarray(np.dstack([np.zeros_like(grey), 255 - grey]))
    files = [saved(upright, kind) for kind in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")]
    files += [saved(upright.rotate(90, expand=True), kind, exif=turned) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    files += [
        saved(upright.convert("CMYK"), "JPEG"),
        saved(on_nothing, "PNG"),
        saved(on_nothing.convert("RGBA"), "WEBP"),
    ]
    files += [saved(Image.fromarray(grey.astype(np.uint16) * 257), kind) for kind in ("PNG", "TIFF")]
    big_endian = Image.frombytes("I;16B", upright.size, (grey.astype(">u2") * 257).astype(">u2").tobytes())
    files += [saved(big_endian, "TIFF"), bytes_of_image(big_endian), bytes_of_image(Image.open(io.BytesIO(files[6])))]
    # The orientation, and a resolution that is stored as text.
    tags = struct.pack("<H", 2) + struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    odd_exif = b"Exif\0\0II*\0" + struct.pack("<I", 8) + tags + bytes(4)
    files.append(saved(upright.rotate(90, expand=True), "JPEG", exif=odd_exif))
    for number, data in enumerate(files):
        picture = Picture.of(data, 10**6)
        assert picture.size == upright.size, number
        assert np.abs(np.asarray(picture.open(), int) - upright).max() <= 8, number


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, r"the picture 'gone.png' does not exist at .*gone.png"),
        ({"images": ["rows.jsonl"]}, "the picture 'rows.jsonl' is damaged, or in none of the formats"),
        ({"images": ["half.png"]}, "the picture 'half.png' cannot be decoded"),
        ({"images": ["half.jpg"]}, "the picture 'half.jpg' cannot be decoded"),
        ({"images": ["large.png"]}, r"the picture 'large.png' has 1,001 x 100 pixels, and data.max_image_pixels is"),
        ({"images": ["thin.png"]}, "the processor refuses a picture of 1000 x 2 pixels"),
        ({"images": ["data:image/png,x"]}, "the picture in it is a data URL, but not in valid base64"),
        ({"images": ["a.png", "a.png"]}, r"its prompt has 1 <image>, but its column 'images' has 2 picture"),
        ({"images": []}, r"its prompt has 1 <image>, but its column 'images' has 0 picture"),
        ({}, "its prompt has <image>, but it has no picture"),
        *[({"prompt": "What?", "images": cell}, "its prompt has 0 <image>") for cell in UNPLACED],
        ({"prompt": [{"role": "user", "content": "What?", "image": "a.png"}]}, "a message has the key 'image'"),
        ({"images": ["floats.tiff"]}, "the picture 'floats.tiff' has 32-bit values"),
        ({"prompt": "<image><|image_pad|>", "images": ["a.png"]}, r"its text holds <\|image_pad\|>"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, "a picture has its own max_pixels"),
        ({"prompt": "<video>", "videos": ["a.mp4"]}, "its column 'videos' is filled, but only text and pictures"),
        ({"prompt": said({"type": "input_audio"}, TEXT)}, "a message holds .* only text and pictures"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(row, message, load, tmp_path):
    (tmp_path / "half.png").write_bytes(PNG[: len(PNG) // 2])
    (tmp_path / "half.jpg").write_bytes(saved(noise(0), "JPEG")[:-300])
    noise(0).convert("F").save(tmp_path / "floats.tiff")
    noise(0, (1001, 100)).save(tmp_path / "large.png")
    noise(0, (1000, 2)).save(tmp_path / "thin.png")
    with pytest.raises(DataError, match=f"rows.jsonl, row 2: {message}"):
        load([{"prompt": "Fine."}, {"prompt": "<image>What?"} | row], max_image_pixels=100_000)


def test_a_url_is_fetched_only_where_a_key_allows_it(load, tmp_path):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [{"prompt": "<image>", "images": [f"http://127.0.0.1:{server.server_port}/un café.png"]}] * 2
        (tmp_path / "un café.png").write_bytes(PNG)
        with pytest.raises(DataError, match=r"is a URL. Download it, or set data.allow_image_urls=true"):
            load(rows)
        assert not asked
        assert load(rows, allow_image_urls=True)[0].media[0].picture.data() == PNG and len(asked) == 1
        server.shutdown()


@pytest.mark.parametrize("side", ["left", "middle", "right"])
def test_a_picture_counts_toward_the_length_and_is_never_cut(side, load):
    rows = [{"prompt": "<image> one two three <image> four", "images": ["a.png"] * 2}]
    whole = load(rows)[0]
    with pytest.raises(DataError, match=f"row 1 has {len(whole.ids)}"):
        load(rows, max_prompt_length=len(whole.ids) - 1)
    for limit in (20, 21, 40, 70):
        cut = load(rows, max_prompt_length=limit, truncation=side)[0]
        assert len(cut.ids) == limit
        assert [cut.ids[item.start - 1 : item.stop + 1].tolist() for item in cut.media] == [
            [3, *[PICTURE_TOKEN] * 6, 4]
        ] * 2
    with pytest.raises(DataError, match="its pictures alone take 20 tokens"):
        load(rows, max_prompt_length=19, truncation=side)


def test_a_group_sends_its_file_once_and_one_that_has_changed_is_named(load, tmp_path):
    prompt = load([{"prompt": "<image>", "images": ["a.png"]}])[0]
    batch = Batch({"media": media_column([prompt.context.media for _ in range(64)])})
    sent = pickle.dumps(batch)
    assert len(PNG) < len(sent) < len(PNG) + 1000
    noise(1).save(tmp_path / "a.png")
    assert pickle.loads(sent)["media"][63][0].picture.data() == PNG
    with pytest.raises(ValueError, match=r"a.png has changed since the run started"):
        pickle.dumps(batch)


def test_geometry3k_is_written_as_rows_and_scored(load, tmp_path):
    original = {"images": [{"bytes": PNG, "path": None}], "problem": "<image>Find x.", "answer": r"2 \sqrt { 3 }"}
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist([original]), tmp_path / f"{split}-00000-of-00001.parquet")
    assert main(["data", "geo3k", "--source", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    (prompt,) = load(None, "out/train.parquet")
    assert prompt.media[0].picture.data() == PNG
    responses = [r"<think>Hm.</think>\boxed{2\sqrt{3}}", r"\boxed{2\sqrt3}", r"<think></think>\boxed{3}"]
    responses.append(r"<think>\boxed{2\sqrt{3}}")
    scores = [compute_score(prompt.data_source, response, prompt.ground_truth)["score"] for response in responses]
    assert scores == [1.0, 0.9, 0.1, 0.0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(0), "PNG", exif=exif)
    assert Picture.of(data, 10**6).open().tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
