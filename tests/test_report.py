from html.parser import HTMLParser

from runtime.report import write_report
from runtime.storage.logs import Log
from runtime.storage.run_folder import RunFolder

MARKUP = '</div><script>alert("x")</script> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts = [], []
        write_report(folder)
        self.feed((folder.path / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_a_run_with_no_step_yet_has_an_empty_report(tmp_path):
    assert not Page(RunFolder(tmp_path)).all("svg")


def test_the_report_compares_first_and_last_and_text_stays_text(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.append({"step": step, "reward": step / 900} for step in range(900))
    for step in (0, 450, 900):
        folder.evaluations.append([{"step": step, "reward": step / 900}])
        (tmp_path / f"eval/step-{step:06d}").mkdir(parents=True)
        Log(tmp_path / f"eval/step-{step:06d}/samples.jsonl").append(
            [
                {"sample": 0, "prompt": MARKUP, "text": MARKUP, "reward": None, "failure": MARKUP},
                {"sample": 0, "prompt": "say", "media": f"eval/{step}.wav", "reward": 1},
            ]
        )
    page = Page(folder)
    assert not page.all("script") and sum(MARKUP in text for text in page.texts) == 5
    assert [audio["src"] for audio in page.all("audio")] == ["eval/0.wav", "eval/900.wav"]
    training, held_out = (line["points"].split() for line in page.all("polyline"))
    assert len(training) <= 300 and held_out == ["0.0,115.0", "122.0,57.5", "244.0,0.0"]
