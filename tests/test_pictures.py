import json

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
from safetensors.torch import load_file, save_file

import antiphon
from runtime.errors import DataError, ModelError
from runtime.pictures import Image, Video
from tests.support.flow import write_clip


def score(folder, rows, reward):
    (folder / "rows.json").write_text(json.dumps([{"prompt": "red", **row} for row in rows]))
    return list(antiphon.score("video", folder / "rows.json", f"rewards=[{reward}]"))


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    def read(image, name, **options):
        image.save(tmp_path / name, **options)
        return Image((tmp_path / name).read_bytes()).pixels()

    (turned := PIL.Image.Exif())[PIL.ExifTags.Base.Orientation] = 6
    assert read(PIL.Image.new("RGB", (4, 2)), "photo.jpg", exif=turned).shape == (4, 2, 3)
    assert (read(PIL.Image.new("I;16", (2, 2), 2**15), "deep.png") == 128).all()
    assert (read(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "clear.png") == 255).all()


def test_a_video_is_scored_with_its_sound_and_a_blank_cell_is_no_file(tmp_path):
    sound = np.zeros((2, 16000), np.float32), 8000
    for name, own in (("sound", sound), ("mute", None)):
        clip = Video.from_frames(np.zeros((2, 16, 16, 3), np.uint8), 1, own)
        (tmp_path / f"{name}.mp4").write_bytes(clip.data)
    (tmp_path / "hear.py").write_text("def f(s): return s.audio.seconds if s.audio else -1")
    rows = [{"video": "sound.mp4", "image": ""}, {"video": "mute.mp4"}]
    heard, mute = score(tmp_path, rows, f"{{kind: python, function: '{tmp_path}/hear.py:f'}}")
    assert heard["reward"] == pytest.approx(2, abs=0.2) and mute["reward"] == -1
    with pytest.raises(DataError, match=r"row 2: .*a `video` with sound"):
        score(tmp_path, rows, "{kind: duration}")


def test_pickscore_fails_only_a_broken_image_and_needs_all_its_tensors(tmp_path):
    write_clip(model := tmp_path / "clip")
    whole = Image.from_pixels(np.zeros((16, 16, 3), np.uint8)).data
    (tmp_path / "whole.png").write_bytes(whole)
    (tmp_path / "cut.png").write_bytes(whole[:40])
    rows = [{"image": f"{name}.png"} for name in ("whole", "cut", "whole")]
    first, cut, last = score(tmp_path, rows, reward := f"{{kind: pickscore, model: {model}}}")
    assert cut["reward"] is None and abs(first["reward"] - last["reward"]) < 1e-6

    tensors = load_file(file := model / "model.safetensors")
    del tensors["text_projection.weight"]
    save_file(tensors, file)
    with pytest.raises(ModelError, match="lacks 1 of its tensors, such as text_projection"):
        score(tmp_path, rows, reward)
