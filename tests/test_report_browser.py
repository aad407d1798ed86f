"""Chromium opens reports of real runs from file://, with no network, and does what a researcher would."""

import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from boundary_jax.analysis.report import write_report
from boundary_jax.analysis.runs import Run
from boundary_jax.cli.main import run
from boundary_jax.evaluation import confidence as calibration
from tests import quick, tiny

pytestmark = pytest.mark.slow

METHODS = ("grpo", "bapo", "saas", "akbe", "joint", "counterfactual", "rft")
COMPARED = ("grpo", "joint", "counterfactual")
MARKUP = '</script><img src=x onerror="document.title=1"><!-- $x^$ {{ 7*7 }}'
MATCHES = "#list [role=option]"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each method has a run of three steps, the last of which meets some questions again."""
    root = tmp_path_factory.mktemp("runs")
    for method in METHODS:
        flags = ["--config.steps=3", "--config.data.questions_per_step=8"]
        flags += ["--config.method.switch_step=1"] * (method in ("bapo", "saas", "joint"))
        assert quick.train(root / method, *flags, config=f"{method}:small") == 0
    return {method: Run(root / method) for method in METHODS}


@pytest.fixture(scope="module")
def comparison(runs, tmp_path_factory):
    """This is the page on three of the runs, each with a test."""
    folder, arguments = tmp_path_factory.mktemp("comparison"), []
    for name in COMPARED:
        workdir, result = runs[name].folder.path, folder / f"{name}.json"
        assert quick.evaluate(result, f"--workdir={workdir}", source=quick.SOURCE / "test.jsonl")
        arguments += [str(workdir), f"--eval={result}"]
    assert run(["report", *arguments, f"--output={folder / 'page.html'}"]) == 0
    return folder / "page.html"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """The test fails if the page throws, logs or asks for anything."""
    page, problems = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield page
    page.close()
    assert not problems


def visit(page, path, **state):
    page.goto(f"{path.as_uri()}#{urlencode(state)}")
    settle(page)


def settle(page):
    """It waits until the open question is unpacked."""
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#question[aria-busy=true]")).to_have_count(0)


def choose(page, **filters):
    for name, value in filters.items():
        control = page.locator(f"[name={name}]")
        control.fill(value) if name == "question" else control.select_option(str(value))
    settle(page)


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_text(title, exact=True)).first


def readout(figure):
    return [row.split("\t") for row in figure.locator(".readout tr").all_inner_texts()]


def copy_of(source, folder):
    return shutil.copytree(source.folder.path, folder, ignore=shutil.ignore_patterns("checkpoints", "start"))


@pytest.mark.parametrize("method", METHODS)
def test_each_methods_own_report_draws_its_charts_and_shows_a_group_as_saved(page, runs, method):
    found = runs[method]
    for view in ("overview", "rewards"):
        visit(page, found.folder.report, view=view)
        assert page.locator("canvas:visible").count() == page.locator(".chart:visible").count() > 1
    visit(page, found.folder.report, view="terms")
    terms = page.locator("dt:visible").all_inner_texts()
    assert {"Reliability", "Probe", "Target", *found.visits.label} <= set(terms)

    rows = found.rollouts(2).query("question_index == 0")
    visit(page, found.folder.report, split="train", step=2, question=rows.question.iloc[0])
    assert page.inner_text("#sampling") == "This page holds every saved rollout."
    assert page.locator(".group h3").all_inner_texts() == [f"{method} · train · step 2"]
    shown = ["".join(text.split()) for text in page.locator(".spans").all_inner_texts()]
    assert shown == ["".join(text.split()) for text in rows.response]
    rewards = [float(text.split()[1]) for text in page.locator(".reward").all_inner_texts()]
    assert rewards == pytest.approx(rows.reward.tolist(), abs=0.005)
    assert page.locator(".card.chosen").count() == rows.target.sum()


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_in_progress_shows_its_finished_steps_and_claims_no_check(page, runs, tmp_path, steps):
    live = copy_of(runs["joint"], tmp_path / "live")
    lines = (live / "metrics.jsonl").read_text().splitlines(keepends=True)
    (live / "metrics.jsonl").write_text("".join(lines[: steps + 1]) + '{"step": ')
    assert run(["report", str(live), f"--output={tmp_path / 'page.html'}"]) == 0
    visit(page, tmp_path / "page.html")
    assert f"step {steps} of 3. It was not checked" in page.inner_text("#health")
    assert "no sign" not in page.inner_text("body")
    page.click("nav >> text=Rewards")
    page.click("nav >> text=Rollouts")
    expect(page.locator(MATCHES)).to_have_count(5 + 8 * steps)


def test_a_run_of_the_previous_release_opens(page, tmp_path):
    old = quick.format_1_copy(tmp_path) / "run"
    write_report([old], old / "report.html")
    visit(page, old / "report.html", split="train")
    assert (page.locator(MATCHES).count(), page.locator(".card").count()) == (4, 4)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_held_out_question_shows_what_each_run_did_side_by_side(page, runs, comparison, split):
    files = {
        "validation": [runs[name].folder.rollouts("eval", 3) for name in COMPARED],
        "test": [comparison.with_name(f"{name}.rollouts.jsonl") for name in COMPARED],
    }
    rows = [tiny.read_jsonl(path)[1] for path in files[split]]
    visit(page, comparison, view="rollouts")
    choose(page, question=f" {rows[0]['question'].upper()} ", split=split)
    assert page.locator(".group h3").all_inner_texts() == [f"{name} · {split} · step 3" for name in COMPARED]
    shown = ["".join(text.split()) for text in page.locator(".spans").all_inner_texts()]
    assert shown == ["".join(row["response"].split()) for row in rows]
    assert len({group.bounding_box()["y"] for group in page.locator(".group").all()}) == 1


def test_a_training_question_shows_all_of_its_visits(page, runs):
    visits = runs["joint"].visits
    twice = visits[visits.question == visits.question.value_counts().idxmax()]
    visit(page, runs["joint"].folder.report, question=twice.question.iloc[0])
    assert page.locator("#visits tbody th").all_inner_texts() == [f"train, step {step}" for step in twice.step]
    assert [text.strip() for text in page.locator("#visits button").all_inner_texts()] == twice.label.tolist()
    page.locator("#visits button").first.click()
    expect(page.locator(".group h3")).to_have_text(f"joint · train · step {twice.step.min()}")
    assert twice.step.nunique() == 2


def test_the_page_says_when_a_question_was_left_out(page, runs, tmp_path):
    folder, output = runs["joint"].folder, tmp_path / "page.html"
    size = folder.report.stat().st_size - 10_000
    write_report([folder.path], output, page_bytes=size)
    assert output.stat().st_size <= size
    visit(page, output, split="train")
    held = set(page.locator("#list .text").all_inner_texts())
    assert "random sample" in page.inner_text("#sampling")
    assert f"{len(held)} of 20 in train" in page.inner_text("#sampling")
    choose(page, question=(missing := min(set(runs["joint"].visits.question) - held)))
    assert f"“{missing}” was left out" in page.inner_text("#left-out")
    choose(page, question="never asked")
    assert (page.locator(MATCHES).count(), page.inner_text("#left-out"), page.inner_text("#question")) == (0, "", "")


def test_filters_look_at_one_rollout_with_search_at_a_time(page, runs, tmp_path):
    """In the first group only a probe abstains. In the second, one rollout abstains and another has the penalty."""
    folder = copy_of(runs["saas"], tmp_path / "run")
    for path in folder.glob("rollouts/train-*"):
        plain = {"valid": True, "abstained": False, "prediction": "x", "tool_calls": 1, "parts": {}}
        rows = [row | plain for row in tiny.read_jsonl(path)]
        probe = next(row for row in rows if row["question_index"] == 0 and not row["search_enabled"])
        first, second, *_ = (row for row in rows if row["question_index"] == 1 and row["search_enabled"])
        probe["abstained"] = first["abstained"] = True
        second.update(tool_calls=2, parts={"search_penalty": -0.05})
        tiny.write_jsonl(path, rows)
    write_report([folder], tmp_path / "page.html")
    for filters, count in [
        ({"outcome": "abstained"}, 1),
        ({"bonus": "search_penalty", "searches": 2}, 1),
        ({"bonus": "search_penalty", "outcome": "abstained"}, 0),
        ({"bonus": "none", "searches": 1}, 8),
        ({"searches": 0}, 0),
    ]:
        visit(page, tmp_path / "page.html", split="train", step=2, **filters)
        assert page.locator(MATCHES).count() == count, filters
    visit(page, tmp_path / "page.html", split="train", outcome="abstained")
    assert page.locator(f"{MATCHES}:has(.abstained)").count() == page.locator(MATCHES).count() == 3
    assert "correctness \N{MINUS SIGN}0.05 search penalty" in page.locator(".reward").nth(1).inner_text()


def test_exact_values_follow_the_pointer_and_the_keyboard(page, runs, comparison):
    def shows(step):
        header, *rows = readout(figure)
        assert header[0] == f"step {step}"
        expected = [runs[name].metrics.response_tokens[step] for name in COMPARED]
        assert [float(row[1]) for row in rows] == pytest.approx(expected, abs=1e-4)

    visit(page, comparison)
    figure = chart(page, "Response length, in tokens")
    shows(3)
    figure.press("ArrowLeft")
    shows(2)
    area = figure.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] / 3, "y": 50})
    expect(figure).to_contain_text("step 1")
    shows(1)
    figure.press("Home")
    assert float(readout(figure)[1][2]) == pytest.approx(runs["grpo"].metrics["eval/response_tokens"][0])
    assert re.search(r"joint is at step 3 of 3\. Its stage 2 starts at step 2\.", page.inner_text("#health"))


def test_a_chart_numbers_each_runs_stage_switch_and_its_readout_has_room(page, runs, tmp_path):
    folder = copy_of(runs["joint"], tmp_path / "later")
    first, _, _, last = runs["joint"].folder.metrics()
    steps = [last | {"step": n, "stage": 1 + (n >= 137)} for n in range(1, 201)]
    tiny.write_jsonl(folder / "metrics.jsonl", [first, *steps])
    write_report([folder, runs["joint"].folder.path], tmp_path / "page.html")
    page.add_init_script("drawn = []; CanvasRenderingContext2D.prototype.fillText = (text) => drawn.push(`${text}`)")
    visit(page, tmp_path / "page.html")
    assert {"2 ", "137 "} <= set(page.evaluate("drawn"))
    assert page.locator(".readout td").evaluate_all("(cells) => cells.every((c) => c.scrollWidth <= c.clientWidth)")
    page.click("nav >> text=Rewards")
    settle(page)
    assert {"stage 2 from step 2", "stage 2 from step 137"} <= set(page.evaluate("drawn"))


def test_the_charts_keep_a_penalty_out_of_stage_1_and_probes_of_two_sizes_apart(page, runs, tmp_path):
    folder = copy_of(runs["joint"], tmp_path / "run")
    first, _, second, _ = runs["joint"].folder.metrics()
    steps = [second | {"step": n, "stage": 1 + (n > 30), "part/search_penalty": -(n > 30)} for n in range(1, 61)]
    tiny.write_jsonl(folder / "metrics.jsonl", [first, *steps])
    write_report([folder], tmp_path / "page.html")
    visit(page, tmp_path / "page.html", view="terms")
    descriptions = page.evaluate("[...document.querySelectorAll('.chart')].map((c) => JSON.parse(c.textContent))")
    (parts,) = (found for found in descriptions if found["title"] == "Bonuses and penalties")
    assert parts["series"][1]["smoothed"] == [0] * 30 + [-1] * 30

    page.click("nav >> text=Rewards")
    probes = runs["joint"].visits.query("step == 1")
    assert probes.rollouts_without_search.nunique() > 1
    figure = chart(page, "Right rollouts without search")
    figure.press("Home")
    header, first_quarter, _ = readout(figure)
    assert (header[0], float(first_quarter[1])) == ("none right", (probes.right_without_search == 0).mean())
    figure.press("End")
    assert readout(figure)[0][0] == "all right"


def test_the_headline_has_counts_intervals_differences_and_the_test(page, runs, comparison):
    visit(page, comparison)
    em = {name: runs[name].metrics["eval/em"][3] for name in COMPARED}
    lines = page.locator("table[aria-label=Validation] tr").all_inner_texts()
    assert re.match(rf"grpo\s+step 3, 5 questions\s+{em['grpo']:.3f}\s+[\d.]+ to [\d.]+", lines[1])
    assert lines[4].split()[:4] == ["joint", "\N{MINUS SIGN}", "grpo", f"{em['joint'] - em['grpo']:+.3f}"]
    assert page.inner_text("table[aria-label=Test]").count("step 3, 4 questions") == 3


def test_a_malformed_rollout_names_its_rule(page, runs):
    visit(page, runs["saas"].folder.report, outcome="malformed")
    assert page.locator(".card:has(.broken)").count() == page.locator(".card.malformed").count() > 0
    assert re.match(r"Turn \d has", page.locator(".broken").first.inner_text())


def test_a_counterfactual_rollout_is_a_tree_with_each_branchs_values(page, runs):
    rows = runs["counterfactual"].rollouts(3)
    rows = rows[rows.groupby("question").question_index.transform("nunique") == 1]
    row = max(rows.itertuples(), key=lambda row: (row.tool_calls, len(row.decisions)))
    visit(page, runs["counterfactual"].folder.report, split="train", step=3, question=row.question)
    node = tree = page.locator(".tree").nth(rows[rows.question == row.question].index.get_loc(row.Index))
    for decision in row.decisions:
        if decision["confidence"] is None:
            assert "broke off" in node.locator("> .decision").inner_text()
            break
        assert f"confidence {decision['confidence']:.2f}" in node.locator("> .decision").inner_text()
        branches = {branch.inner_text().split()[0]: branch for branch in node.locator("> ul > li").all()}
        assert set(branches) == set(decision["expected"])
        assert (decision["draft"] or "no answer").strip() in branches["answer"].inner_text()
        for action, branch in branches.items():
            words = branch.locator("> .values").inner_text().replace("\N{MINUS SIGN}", "-")
            values = {kind: float(value) for kind, value in re.findall(r"(\w+) ([+-][\d.]+)", words)}
            saved = {kind: decision[kind][action] for kind in ("expected", "earned") if action in decision[kind]}
            assert values == pytest.approx(saved, abs=0.0051)
        node = node.locator("> ul > li > .subtree")
    *searches, _ = tree.locator(".taken > .branch").all_inner_texts()
    assert [re.search("“(.*)”", text)[1] for text in searches] == re.findall("<search>(.*?)</search>", row.response)
    assert searches


def test_a_group_sets_apart_its_prompt_variants_and_its_greedy_rollouts(page, runs, tmp_path):
    path = copy_of(runs["akbe"], tmp_path / "run") / "rollouts/train-000001.jsonl"
    rows = [row for row in tiny.read_jsonl(path) if row["question_index"] == 0]
    hinted = next(row for row in rows if row["search_enabled"]) | {"variant": "hinted", "greedy": True}
    tiny.write_jsonl(path, [*rows, hinted])
    write_report([tmp_path / "run"], tmp_path / "page.html")
    visit(page, tmp_path / "page.html", split="train", step=1)
    kinds = page.locator(".group h4").all_inner_texts()
    assert sorted(kinds) == ["Probe, without search", "With search", "With search, under the prompt “hinted”"]
    assert ["greedy" in text for text in page.locator(".card .note").all_inner_texts()] == [False] * len(rows) + [True]


def test_only_an_agent_with_a_confidence_has_calibration_and_risk_coverage_curves(page, runs, comparison):
    visit(page, comparison)
    drafts = calibration.drafts(tiny.read_jsonl(runs["counterfactual"].folder.rollouts("eval", 3)))
    error = calibration.expected_calibration_error(calibration.calibration_curve(drafts.confidence, drafts.right))
    _, (name, *_) = readout(chart(page, "Validation: calibration"))
    assert name == f"counterfactual, step 3, 5 drafts: ECE {error:.3f}"
    figure = chart(page, "Validation: risk against coverage")
    assert list(map(float, readout(figure)[1][1:3])) == pytest.approx([1, 1 - drafts.right.mean()])
    figure.press("Home")
    assert float(readout(figure)[1][3]) == pytest.approx(drafts.confidence.max(), abs=1e-3)
    expect(chart(page, "Test: calibration")).to_be_visible()


def test_the_url_keeps_the_view_through_a_change_of_run_a_reload_and_back(page, runs, comparison):
    def view():
        settle(page)
        controls = [page.input_value(f"[name={name}]") for name in ("run", "split", "outcome")]
        return controls, page.inner_text("#list"), page.inner_text("#question")

    visit(page, comparison, view="rollouts")
    choose(page, run="grpo", split="train", outcome="wrong")
    page.locator(MATCHES).nth(2).click()
    before = view()
    choose(page, run="joint")
    after = view()
    assert after[0] == ["joint", "train", "wrong"]
    assert "joint" in after[1]
    assert "grpo" not in after[1]
    assert "split=train&run=joint&outcome=wrong" in page.url

    page.reload()
    assert view() == after
    page.goto(runs["grpo"].folder.report.as_uri())
    page.go_back()
    assert view() == after
    page.go_back()
    expect(page.locator("[name=run]")).to_have_value("grpo")
    assert view() == before
    page.click("nav >> text=Terms")
    page.click("nav >> text=Rollouts")
    assert view() == before


def test_the_keyboard_reaches_any_groups_rollouts_in_a_few_tabs(page, comparison):
    visit(page, comparison, view="rollouts")
    page.focus("[name=question]")
    for _ in range(9):
        page.keyboard.press("Tab")
    expect(page.locator("#list")).to_be_focused()
    for key in ("End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    settle(page)
    expect(page.locator("#question")).to_be_focused()
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
    assert page.inner_text("#question h2") == page.inner_text("[aria-selected=true] .text")
    assert page.inner_text("#count").endswith("These are 101 to 114.")  # A run has 4 + 2 * 5 + 3 * 8 groups.
    assert page.get_attribute("#list", "aria-activedescendant") == "match-112"


def test_a_phone_fits_every_view_with_a_long_name_and_scrolls_to_the_open_group(page, runs, tmp_path):
    name = "joint_with_a_very_long_name_" * 4
    write_report([copy_of(runs["joint"], tmp_path / name), copy_of(runs["akbe"], tmp_path / "b")], tmp_path / "a.html")
    page.set_viewport_size({"width": 390, "height": 700})
    for view in ("terms", "rewards", "overview", "rollouts"):
        visit(page, tmp_path / "a.html", view=view)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, view
        if view == "overview":
            legend = page.locator(".readout th", has_text=name).first
            assert legend.evaluate("(cell) => cell.scrollWidth <= cell.clientWidth")
            canvas = page.locator("canvas").first
            assert canvas.evaluate("(canvas) => canvas.width") == canvas.bounding_box()["width"] > 350
    assert page.locator("#list .text").first.bounding_box()["width"] > 300
    page.locator(MATCHES).nth(1).click()
    expect(page.locator(".group h3").first).to_be_in_viewport()
    link = page.url
    page.goto(runs["grpo"].folder.report.as_uri())
    page.goto(link)
    expect(page.locator(".group h3").first).to_be_in_viewport()
    visit(page, tmp_path / "a.html", run="b", split="train")  # Its column of the visits is the last.
    current = page.locator("#visits [aria-current=true]").bounding_box()
    assert current["x"] + current["width"] <= 390


def test_markup_stays_text_and_a_failure_is_named(page, runs, tmp_path):
    folder = copy_of(runs["counterfactual"], tmp_path / "<img src=x>$x^$")
    marked = dict.fromkeys(("question", "prediction", "reason", "label"), MARKUP) | {"golden_answers": [MARKUP]}
    marked |= {"response": MARKUP * 2, "spans": [["policy", len(MARKUP)], ["search", len(MARKUP)]]}
    for path in folder.glob("rollouts/train-*"):
        rows = [row | marked | {"parts": {MARKUP: 1}} for row in tiny.read_jsonl(path)]
        tiny.write_jsonl(path, [row | {"decisions": [d | {"draft": MARKUP} for d in row["decisions"]]} for row in rows])
    changes = {"well_formed": 0, f"part/{MARKUP}": 1}
    tiny.write_jsonl(folder / "metrics.jsonl", [row | changes for row in Run(folder).folder.metrics()])
    write_report([folder], tmp_path / "page.html")

    visit(page, tmp_path / "page.html")
    assert page.inner_text(".finding b") == f"Format collapse in {folder.name}."
    page.click("nav >> text=Rewards")
    assert readout(chart(page, "Share of questions by label"))[1][0] == MARKUP
    visit(page, tmp_path / "page.html", question=MARKUP, label=MARKUP, bonus=MARKUP)
    assert page.inner_text("#question h2") == page.locator(".spans .search").first.inner_text() == MARKUP
    assert MARKUP in page.locator(".tree").first.inner_text()
    assert page.title() == f"{folder.name} · boundary_jax"
    assert page.locator("img").count() == 0
