"""The report, in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from runtime.audio import Audio
from runtime.pictures import Image, Video
from runtime.report import write_report
from runtime.storage.run_folder import RunFolder

MARKUP = '</div><script>document.title = "x"</script><img src="x"> {{ 7 * 7 }}'
PIXELS = np.zeros((4, 16, 16, 3), np.uint8)
MEDIA = {
    "a #1?.wav": Audio.from_waveform(np.zeros(12000, "f4"), 24000),
    "a.png": Image.from_pixels(PIXELS[0]),
    "a.mp4": Video.from_frames(PIXELS, 8),
}


def opened(folder, look):
    """Returns what `look` finds on the page, and the addresses that the page asked for."""
    write_report(folder)
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((folder.path / "report.html").as_uri())
        page.wait_for_function(
            "() => [...document.querySelectorAll('audio, video')].every(e => e.readyState)"
        )
        return page.evaluate(look), asked


def test_a_run_with_no_step_yet_has_an_empty_report(tmp_path):
    write_report(RunFolder(tmp_path))
    assert "<svg" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_first_and_last_samples_can_be_read_heard_and_watched_offline(tmp_path):
    folder, talk = RunFolder(tmp_path), [{"role": "tool", "content": MARKUP}]
    folder.metrics.append({"step": step, "reward": step / 900} for step in range(900))
    for step in (0, 450, 900):
        change = {"reward_change_low": 0.25, "reward_change_high": 0.75} if step else {}
        folder.evaluations.append([{"step": step, "reward": step / 900, **change}])
        said = {"text": MARKUP, "reward": None, "failure": MARKUP, "messages": talk}
        samples = [{"sample": 0, "prompt": MARKUP, **said}]
        for name, media in MEDIA.items():
            path = f"eval/step-{step:06d}/{name}"
            folder.desk.write_file(tmp_path / path, media.data)
            samples.append({"sample": 0, "prompt": "say", "media": path, "reward": 1})
        folder.judged(step).append(samples)
    page, asked = opened(
        folder,
        """() => {
            const all = (tag, read) => [...document.querySelectorAll(tag)].map(read);
            return {
                text: document.body.textContent,
                title: document.title,
                seconds: all("audio, video", e => e.duration),
                widths: all("img, video", e => e.naturalWidth ?? e.videoWidth),
                lines: all("polyline", e => e.points.length),
            };
        }""",
    )
    assert page["text"].count(MARKUP) == 7 and page["title"].endswith("Antiphon")
    assert "+0.250 to +0.750" in page["text"]
    assert page["seconds"] == pytest.approx([0.5] * 4, abs=0.13) and page["widths"] == [16] * 4
    assert page["lines"][0] <= 300 and page["lines"][1] == 3
    assert all(url.startswith(tmp_path.as_uri()) and "450" not in url[-25:] for url in asked)
