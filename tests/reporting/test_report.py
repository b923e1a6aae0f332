import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from da_det.cli.printing import print_result
from da_det.domain_shift.description import describe_survey
from da_det.domain_shift.types import Shift, Survey
from da_det.reporting.box_changes import GAINED_COLOR, LOST_COLOR
from da_det.reporting.report import render_report
from da_det.reporting.survey_report import render_survey_report
from da_det.structures import BoxTable

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
SCRIPT_NAME = "<script>document.write('run')</script>"
CLASS_NAMES = [SCRIPT_NAME, "é", *(f"class {index}" for index in range(2, 10))]
VERDICTS = {"night": "adopt", "fog": "keep_original", "day": "inconclusive"}

UNCHANGED_ROW = [1, 0.9, 0.1, 0.3, 0.3, 0.7]
LOST_ROW = [2, 0.9, 0.4, 0.3, 0.6, 0.7]
GAINED_ROW = [3, 0.9, 0.7, 0.3, 0.9, 0.7]

# Loads the report in a frame of the given width, and records what the browser has rendered.
PROBE_PAGE = """<pre></pre><iframe src="report.html" width=%d height=900 onload="
    const page = this.contentDocument, images = [...page.images];
    document.querySelector('pre').textContent = encodeURIComponent(JSON.stringify({
        text: page.body.innerText,
        script_count: page.scripts.length,
        image_widths: images.map(image => image.naturalWidth ? image.clientWidth : 0),
        clipped_table_count: [...page.querySelectorAll('table:not(#study, #trials)')].filter(
            table => table.offsetWidth > page.body.offsetWidth
        ).length,
        page_width: page.documentElement.scrollWidth,
    }))"></iframe>"""


@pytest.fixture
def summary():
    """The summary of a sweep with three targets and ten classes."""
    class_scores = {
        "before": dict.fromkeys(CLASS_NAMES, 40),
        "after": dict.fromkeys(CLASS_NAMES, 60),
    }
    history = [{"step": 0, "selection_score": 1.0}, {"step": 10, "selection_score": 2.0}]
    settings = {"lambda": 0.5}
    test_scores = {"AP50": {"mean": 61.0, "std": 1.5}, "AP": {"mean": 30.0, "std": None}}
    return {
        "verdict": "keep_original",
        "reason": "The adapted model is worse on fog.",
        "classes": CLASS_NAMES,
        "targets": [
            {
                "name": name,
                "verdict": verdict,
                "reason": f"The reason for {name}.",
                "retained": name == "day",
                "model": "/run/candidate.pth" if verdict == "adopt" else "/run/model.pth",
            }
            for name, verdict in VERDICTS.items()
        ],
        "next_step": {"text": "Label 20 images.", "command": "da-det suggest --model /run"},
        "ap50": {"labelled target images": class_scores, "/data" * 12: class_scores},
        "thresholds": {},
        "survey": {"Scale (night)": "Objects are as large as in the source."},
        "box_sizes": class_scores,
        "altered_source_ap50": class_scores,
        "h_divergence": {},
        "has_source": True,
        "plan": {"Steps": "10"},
        "model": "/run/model.pth",
        "candidate": "candidate.pth",
        "report": "/run/report.html",
        "needs": "",
        "model_step": 0,
        "steps": 10,
        "label_steps": 0,
        "validator": "agreement",
        "history": history,
        "trials": [
            {"trial": 1, "settings": settings, "seed": 0, "status": "finished", "history": history}
        ],
        "study": [
            {
                "settings": settings,
                "seeds": [0, 1],
                "selection_score": 2.0,
                "test": {"test.json": test_scores},
            }
        ],
        "command": "da-det sweep",
        "directory": "/project",
    }


@pytest.fixture
def survey_summary():
    """The summary of a survey with three targets and ten classes."""
    findings = {name: [] for name in CLASS_NAMES}
    findings |= {"class 8": ["Objects are missed."], "class 9": ["Objects are missed."]}
    targets = [
        {
            "name": name,
            "rank": rank,
            "path": f"/data/{name}",
            "recommendation": recommendation,
            "reason": f"The reason for {name}.",
            "degradation": 0.5,
            "interval": [0.4, 0.6],
            "images": 9,
            "survey": {},
            "findings": findings,
        }
        for rank, name, recommendation in zip(
            (1, 2, 3), VERDICTS, ("adapt", "label", "leave"), strict=True
        )
    ]
    return {
        "classes": CLASS_NAMES,
        "targets": targets,
        "reference": "the source",
        "notes": [],
        "next_step": {"text": "Adapt the model.", "command": "da-det adapt --model /run"},
    }


@pytest.fixture
def render(tmp_path):
    """Renders either summary. In each target, one of three images has a lost and a gained box."""
    records = []
    before_rows = []
    after_rows = []
    for index in range(3 * len(VERDICTS)):
        path = tmp_path / f"{index}.png"
        Image.new("RGB", (200, 100)).save(path)
        records.append({"file_name": str(path), "domain": index // 3 + 1})
        before_rows.append([index, *UNCHANGED_ROW])
        after_rows.append([index, *UNCHANGED_ROW])
        if index % 3 == 2:
            before_rows.append([index, *LOST_ROW])
            after_rows.append([index, *GAINED_ROW])
    detections = [BoxTable.from_rows(before_rows), BoxTable.from_rows(after_rows)]
    outputs = SimpleNamespace(detections=detections[0], second_view_detections=detections[1])

    def render_summary(summary):
        if "verdict" in summary:
            return render_report(summary, detections, records)
        samples = {target["name"]: (records, outputs) for target in summary["targets"]}
        return render_survey_report(summary, samples)

    return render_summary


def extract_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def find_color_columns(image_url, color):
    """Return the horizontal positions of the pixels with `color`, as fractions of the width."""
    image = Image.open(io.BytesIO(base64.b64decode(image_url)))
    has_color = (np.abs(np.asarray(image, int) - color) < 20).all(2)
    return has_color[image.height // 2].nonzero()[0] / image.width


def test_each_target_has_its_verdict_model_and_box_counts(summary, render):
    page = render(summary)
    assert "night Adopt candidate.pth fog Keep the original model.pth" in extract_text(page)
    assert summary["reason"] in page.partition("</header>")[0]
    assert "<h1>Adopt the adapted model on only 1 of 3 targets" in page
    sections = re.findall("<section.*?</section>", page, re.DOTALL)
    for index, (name, section) in enumerate(zip(VERDICTS, sections, strict=True)):
        text = extract_text(section)
        assert f"The reason for {name}." in text
        assert "é 3 3 0 0 class 2 1 0 0 1 class 3 0 1 1 0" in text
        assert f"no such box of {SCRIPT_NAME}, class 4, class 5," in text
        assert re.search(r"(\d)\.png: 1 gained, 1 lost", text)[1] == str(3 * index + 2)


def test_accuracy_table_has_each_change_and_the_mean(summary, render):
    scores = {"before": {"car": 50, "Car": 20}, "after": {"car": 45, "Car": 35, "bus": 10}}
    page = render(summary | {"ap50": {"test.json": scores}})
    text = extract_text(page).replace("\N{EN DASH}", "none")
    assert "car 50.0 45.0 -5.0 Car 20.0 35.0 +15.0 bus none 10.0 none mean 35.0 30.0 -5.0" in text


def test_survey_groups_classes_with_equal_findings(survey_summary, render, capsys):
    print_result("survey", survey_summary | {"report": "/run/report.html"})
    assert capsys.readouterr().out.count("class 8, class 9: Objects are missed.") == 2
    text = extract_text(render(survey_summary))
    assert "2 of 3 targets need work" in text
    assert text.count(f"class 8, class 9 Objects are missed. {SCRIPT_NAME}, é, class 2,") == 3


@pytest.mark.parametrize("fixture_name", ["summary", "survey_summary"])
@pytest.mark.parametrize("user_name", ["`adapt`", "it`s", "<i>`"])
def test_commands_become_code_and_user_names_stay_text(fixture_name, user_name, render, request):
    summary = request.getfixturevalue(fixture_name)
    sentence = f"On {user_name}, run `da-det compare` or `adapt <RUN>`."
    summary["targets"][0] |= {"name": user_name, "reason": sentence}
    summary["next_step"]["text"] = sentence
    summary |= {"reason": sentence, "needs": sentence, "notes": [sentence]}
    page = render(summary)
    commands = re.findall('<code class="command">(.*?)</code>', page)
    assert set(commands) == {"da-det compare", "adapt &lt;RUN&gt;"}
    assert "`" not in extract_text(page).replace(user_name, "")
    assert page.count(f"On {html.escape(user_name)}, run") == len(commands) // 2


def test_a_command_block_keeps_its_spaces(summary, render):
    summary["next_step"]["command"] = "da-det suggest --model '/my  <run>'"
    block = re.search("<pre>(.*?)</pre>", render(summary), re.DOTALL)[1]
    assert html.unescape(re.sub("<[^>]*>", "", block)) == summary["next_step"]["command"]


def test_inherited_shift_has_a_scale_and_no_object_counts():
    survey = Survey([Shift(0.5, [0.5]), Shift(0.5, [0.5], [2.0])])
    topics = list(describe_survey(survey, ["car"], ["earlier", "new"]))
    assert topics == ["Scale (earlier)", "Scale (new)", "Objects (new)"]


def test_lost_and_gained_boxes_are_highlighted(summary, render):
    before_url, after_url, *_ = re.findall('image/jpeg;base64,([^"]*)', render(summary))
    for url, color, row in [
        (before_url, LOST_COLOR, LOST_ROW),
        (after_url, GAINED_COLOR, GAINED_ROW),
    ]:
        columns = find_color_columns(url, color)
        assert [columns.min(), columns.max()] == pytest.approx([row[2], row[4]], abs=0.01)
    assert not len(find_color_columns(before_url, GAINED_COLOR))
    assert not len(find_color_columns(after_url, LOST_COLOR))


@pytest.mark.parametrize("has_source", [True, False])
def test_source_is_requested_only_if_the_run_has_none(summary, render, has_source):
    page = render(summary | {"has_source": has_source})
    assert ("no source images" in page) != has_source


def test_study_shows_mean_and_standard_deviation(summary, render):
    assert "0.5 0, 1 2.00 61.0 ± 1.5 30.0" in extract_text(render(summary))


def test_terminal_output_lists_targets_and_ends_with_the_next_step(summary, capsys):
    print_result("sweep", summary)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "0.5 2 2.00 61.0 +/- 1.5" in lines
    assert "night adopt /run/candidate.pth" in lines
    assert lines[-2:] == ["Next: Label 20 images.", "da-det suggest --model /run"]


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="requires Chromium")
@pytest.mark.parametrize(("page_width", "min_image_width"), [(400, 340), (1280, 600)])
@pytest.mark.parametrize(("fixture_name", "image_count"), [("summary", 13), ("survey_summary", 12)])
def test_browser_renders_each_page(
    fixture_name, image_count, page_width, min_image_width, render, tmp_path, request
):
    summary = request.getfixturevalue(fixture_name)
    (tmp_path / "report.html").write_text(render(summary))
    (tmp_path / "probe.html").write_text(PROBE_PAGE % page_width)
    flags = ["headless", "dump-dom", "allow-file-access-from-files", "no-first-run"]
    for feature in ("gpu", "quic", "background-networking", "component-update", "sync"):
        flags.append(f"disable-{feature}")
    flags.append(f"user-data-dir={tmp_path / 'profile'}")
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    page = json.loads(unquote(re.search("<pre>(.*)</pre>", process.stdout)[1]))

    assert summary["next_step"]["command"] in page["text"]
    assert page["clipped_table_count"] == 0
    assert SCRIPT_NAME in page["text"]
    assert page["script_count"] == 0
    assert len(page["image_widths"]) == image_count
    assert min(page["image_widths"]) >= min_image_width
    assert page["page_width"] <= page_width
