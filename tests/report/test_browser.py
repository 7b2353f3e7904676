"""The jobs that a reader does with report.html."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import example
from models import model as parsed

import opfit
from opfit.cli import execute
from opfit.demo import demo_model
from opfit.report.units import duration

MODEL = """x[1,4,8,8] #w[4,4,1,1] |
    stem = Conv(x, w) swish = HardSwish(stem) squash = Sigmoid(swish) head = Conv(squash, w)"""
# No rewrite cures Inverse, and the Relu after it has no work that would pay for a stage.
HOSTED = """x[1,4,8,8] #w[4,4,1,1] |
    stem = Conv(x, w) swish = HardSwish(stem) det = com.microsoft.Inverse(swish) last = Relu(det)"""
SAMPLES = {"image": np.random.default_rng(0).random((16, 1, 3, 32, 32), np.float32)}
AUDIT = Path(__file__).with_name("audit.js").read_text("utf-8")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return opfit.fit(demo_model(), "synap", tmp_path_factory.mktemp("q"), calibration=SAMPLES)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    return opfit.fit(example(HOSTED)[0], "rml-directml", tmp_path_factory.mktemp("h"))


@pytest.fixture(scope="module")
def compared():
    return opfit.check(demo_model(), detailed=True)


def chosen(page):
    return page.inner_text("#inspector .full-name")


def texts(page, selector):
    return page.locator(selector).filter(visible=True).all_inner_texts()


def is_in_view(page, selector):
    box = page.locator(selector).filter(visible=True).first.bounding_box()
    return box["y"] >= 0 and box["y"] + min(box["height"], 40) <= page.viewport_size["height"]


def open_everything(page):
    while (more := page.locator("button.more").filter(visible=True)).count():
        more.first.click()


def chain(length, bad):
    ops = ["Tan" if index == bad else "Relu" for index in range(length)]
    nodes = " ".join(f"t{index + 1} = {op}(t{index})" for index, op in enumerate(ops))
    return opfit.check(example(f"t0[1,4,2,2] | {nodes}")[0], "sima", deny=["Tan", "Sin"])


def test_a_fit_shows_before_and_after_and_what_a_node_became(show, tmp_path):
    page = show(opfit.fit(example(MODEL)[0], "rml-directml", tmp_path / "out"))
    assert page.inner_text("h1") == "g on rml-directml: fits"
    assert page.locator(".tile dd").first.inner_text() == "3 → 1"
    assert (chosen(page), page.inner_text(".fate")) == ("swish", "cured")
    assert texts(page, ".flow .node b") == ["Conv", "HardSwish", "Sigmoid"]
    assert page.get_attribute(".broken a", "href").startswith("https://")
    assert page.inner_text(".lineage h4") == "Rewritten to"
    page.click(".lineage .node:has-text('Mul')")
    assert texts(page, ".lineage .node b") == ["HardSwish"]


def test_each_host_node_says_why_and_what_was_tried(show, hosted):
    page, reasons = show(hosted), {g.nodes[0]: g.reason for g in hosted.host_nodes}
    page.click("#hosted summary:has-text('Relu')")
    assert texts(page, "#inspector h3 .badge") == ["on the host"]
    assert (chosen(page), page.inner_text(".note.host p")) == ("last", reasons["last"])
    page.click("#hosted summary:has-text('Inverse')")
    assert page.inner_text(".broken h4") == reasons["det"]
    explained = opfit.check(example(HOSTED)[0], "rml-directml", explain="det").explanation
    lines = [f"{a.rewrite}: {a.outcome}, {a.detail}" for a in explained.attempts]
    assert texts(page, ".attempts .paged > div") == lines != []


def test_a_check_gives_host_reasons_too(show):
    page = show(opfit.check(example(HOSTED)[0], "rml-directml"))
    page.click("#hosted summary:has-text('Relu')")
    assert "host" in page.inner_text(".note.host p")
    page.click("#findings summary:has-text('Inverse')")
    assert page.inner_text(".cure p").startswith("None known")


def test_the_lowest_dot_opens_its_layer(show, quantized):
    page, layers = show(quantized), quantized.quantization.layers
    worst = min(layers, key=lambda layer: layer.own_sqnr)
    page.locator(".plot circle.own").nth(layers.index(worst)).click(force=True)
    note = page.inner_text(".note.own")
    assert f"Layer {worst.name}" in note and worst.precision in note
    assert re.findall(r"(\S+) dB", note) == [
        f"{worst.own_sqnr:.1f}",
        f"{worst.accumulated_sqnr:.1f}",
    ]
    assert "After fit" in page.inner_text("#inspector > dl")


def test_the_table_of_layers_sorts_explains_and_opens_each_layer(show, quantized):
    page, layers = show(quantized), quantized.quantization.layers
    assert "given exact inputs" in page.inner_text("#by-layer > .hint")
    page.click("#layers th:has-text('Accumulated') button")
    ranked = sorted(layers, key=lambda layer: layer.accumulated_sqnr)
    open_everything(page)
    assert texts(page, "#layers .name") == [layer.name for layer in ranked]
    opened = page.evaluate("""() => [...document.querySelectorAll("#layers tbody tr")].map(
        (row) => (row.click(), document.querySelector(".note.own h4 code").textContent))""")
    assert opened == [layer.name for layer in ranked]
    page.click("#layers th:has-text('Accumulated') button")
    assert page.get_attribute("#layers [aria-sort]", "aria-sort") == "descending"


def test_time_is_drawn_by_engine_and_by_layer_before_and_after(show, quantized):
    page, estimates = show(quantized), (quantized.before.estimate, quantized.after.estimate)
    keys = [f"{name} {duration(time)}" for e in estimates for name, time in e.by_engine.items()]
    assert texts(page, ".engines .key") == keys
    slowest = estimates[0].layers[0]
    page.click("#times th:has-text('As given') button")
    name, _, engines, before, _ = texts(page, "#times tbody tr:first-child td")
    assert (name, before.strip()) == (slowest.name, duration(slowest.milliseconds))
    assert engines.startswith(slowest.engine)
    page.click("#times tbody tr")
    assert chosen(page) == slowest.name


def test_chips_are_ranked_by_time_and_a_bound_is_not_ranked_with_them(show, compared):
    page, by_name = show(compared), {result.target: result.estimate for result in compared}
    ranked = [by_name[name] for name in texts(page, "tr[data-subject] b")]
    fitted = sorted(e.milliseconds for e in ranked if e and e.basis == "fitted")
    assert [e.milliseconds for e in ranked[: len(fitted)]] == fitted


def test_a_cure_is_the_nodes_own_with_what_it_does_and_the_next_command(
    show, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    onnx.save(demo_model(), "demo.onnx")
    execute(["check", "demo.onnx", "--html", "all.html", "--deny", "Tan"])
    page, result = show(path=Path("all.html")), opfit.check("demo.onnx", "sima")
    page.click("tr[data-subject]:has(b:text-is('sima'))")
    assert texts(page, ".command code") == ["opfit fit demo.onnx -t sima --deny Tan"]
    shared = next(cause for cause in result.causes if len(cause.ops) > 1)
    for name in {
        result.findings[at].op: result.findings[at].node for at in shared.findings
    }.values():
        page.fill("#search", name)
        page.locator(f"#findings .row:has(bdi:text-is('{name}'))").first.dispatch_event("click")
        assert texts(page, ".cure li code") == list(result.cures[name])
        assert all(len(line.split()) > 4 for line in texts(page, ".cure li"))


def test_counts_agree_on_the_page_in_the_terminal_and_in_the_result(show, tmp_path, capsys):
    text = "x[1,4,8,8] int64 k[1,4] | a = Erf(x) b = Softplus(a) c = Abs(k) d = Abs(b) e = Det(d)"
    onnx.save(example(text, opset=17)[0], tmp_path / "m.onnx")
    result = opfit.check(tmp_path / "m.onnx", "rml-mps")
    page = show(result)
    tally = [f"{count} {verdict}" for verdict, count in result.verdicts.items()]
    execute(["check", str(tmp_path / "m.onnx"), "-t", "rml-mps"])
    assert ", ".join(tally) in capsys.readouterr().out
    assert ", ".join(tally) in texts(page, ".tile .hint")
    assert texts(page, ".filter label") == ["all", *(each for each in tally if "ok" not in each)]
    for verdict in result.verdicts.keys() - {"ok"}:
        page.click(f".filter label:has-text('{verdict}')")
        listed = set(page.locator("#findings .row code").all_text_contents())
        assert listed == {each.node for each in result.findings if each.verdict == verdict}


def test_host_nodes_are_counted_alike_everywhere(show, hosted):
    in_stages = sum(s.nodes for s in hosted.after.placement.stages if s.device == "host")
    on_the_page = sum(int(text.split()[0]) for text in texts(show(hosted), "#hosted .count"))
    assert in_stages == on_the_page == sum(len(group.nodes) for group in hosted.host_nodes)


def test_search_and_selection_outlast_another_target_a_reload_and_back(show, compared):
    page = show(compared)
    page.select_option("#subjects", "sima")
    page.fill("#search", "SOFTMAX")
    page.click("#findings .row")
    page.click(".filter label:has-text('unsupported')")
    page.select_option("#subjects", "rml-mps")
    for step in (page.reload, page.go_back):
        assert (page.input_value("#search"), chosen(page)) == ("SOFTMAX", "softmax")
        step()
    assert (page.inner_text(".map b"), chosen(page)) == ("sima", "softmax")
    assert page.inner_text(".filter label:has(:checked)").endswith("unsupported")
    page.goto(page.url.partition("#")[0] + "#on=gone&node=gone&zoom=9-1&only=x&times=-x&in=7")
    assert texts(page, ".map .range") != []


@pytest.mark.parametrize("width", [1280, 800])
def test_a_choice_shows_in_view(show, compared, width):
    page = show(compared, width=width)
    page.click("tr[data-subject]:has(b:text-is('synap'))")
    assert is_in_view(page, "#subject header h2")
    page.click("#times tbody tr:last-child")
    assert is_in_view(page, "#inspector h3")
    page.click(".grid-of-operators tr:has-text('Softmax') button")
    assert is_in_view(page, "#findings .row:has-text('softmax')")


def test_every_long_list_opens(show):
    readers = " ".join(f"y{index} = com.microsoft.Inverse(hub)" for index in range(9))
    page = show(opfit.check(example(f"x[1,4,2,2] | hub = Relu(x) {readers}")[0], "sima"))
    open_everything(page)
    assert len(texts(page, "#findings .row")) == 9
    page.click(".flow .node:has-text('hub')")
    page.click(".flow .node:has-text('7 more')")
    open_everything(page)
    assert len(texts(page, ".flow .node:has-text('Inverse')")) == 9
    assert not re.search(r"\d more", page.inner_text("body"))


def test_one_bad_node_in_ten_thousand_can_be_seen_clicked_and_zoomed_to(show):
    page = show(chain(10_000, bad=5000))
    assert page.locator("body *").count() < 600
    box = page.locator(".area path.unsupported").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.click(x - 100, y)
    assert chosen(page) != "t5001"
    page.mouse.click(x, y)
    assert chosen(page) == "t5001"
    page.mouse.move(x - 20, y)
    page.mouse.down()
    page.mouse.move(x + 20, y)
    page.mouse.up()
    zoomed = page.inner_text(".map .range")
    page.get_by_label("Pan right").click()
    assert page.inner_text(".map .range") > zoomed
    page.get_by_label("Step back").click()
    assert page.inner_text(".map .range") == zoomed
    page.get_by_label("Show all").click()
    assert page.inner_text(".map .range") == "10,000 nodes"
    page.go_back()
    assert page.inner_text(".map .range") == zoomed


def test_the_keyboard_reaches_the_maps_the_plot_and_the_tables(show, quantized):
    page, stops = show(quantized), []
    for _ in range(45):
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.ariaLabel || ''").split(".")[0])
    assert {"As given", "After fit", "Signal to noise by layer"} <= set(stops)
    for key in ("Home", "ArrowRight", "+"):
        page.press(".area", key)
    assert chosen(page) == quantized.before.placement.nodes[1].name
    assert page.inner_text(".map .range").startswith("1 to ")
    for key in ("End", "ArrowLeft"):
        page.press(".plot svg", key)
    assert page.inner_text(".note.own h4 code") == quantized.quantization.layers[-2].name
    page.press("#layers th:has-text('Layer') button", "Enter")
    page.keyboard.press("Enter")
    assert page.get_attribute("#layers [aria-sort]", "aria-sort") == "descending"


def test_the_operator_table_needs_no_colour(show, compared):
    page = show(compared)
    legend = dict(key.split() for key in texts(page, "[data-name=Operators] .legend > span"))
    cells = page.eval_on_selector_all(
        ".grid-of-operators button", "all => all.map((cell) => [cell.textContent, cell.title])"
    )
    assert len({legend[text[0]] for text, _ in cells}) > 2
    assert all(f"{text[2:]} {legend[text[0]]}" == title for text, title in cells)


@pytest.mark.parametrize(("width", "scheme"), [(800, "light"), (1280, "dark")])
def test_all_text_is_legible_and_whole(show, compared, quantized, hosted, width, scheme):
    for result in (compared, quantized, hosted):
        page = show(result, width=width, scheme=scheme)
        page.locator("main [data-node]").filter(visible=True).first.click()
        assert page.evaluate(AUDIT) == []


def test_a_missed_floor_leaves_a_report_beside_the_folder_until_a_fit_succeeds(show, tmp_path):
    samples = np.random.default_rng(0).standard_normal((16, 1, 4, 8, 8), np.float32)
    arguments = example(MODEL)[0], "snpe-htp", tmp_path / "out"
    result = opfit.fit(*arguments, calibration=samples, min_sqnr=200)
    assert [path.name for path in tmp_path.iterdir()] == ["out-failed.html"]
    page = show(path=Path(result.report))
    assert page.inner_text("h1").endswith("failed")
    assert result.failure in page.inner_text("header")
    assert page.inner_text(".note.own h4 code") == result.quantization.blamed[0].name
    assert result.quantization.blamed[0].reason in page.inner_text(".note.own")
    opfit.fit(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (tmp_path / "out-failed.html").write_text("mine")
    assert opfit.fit(*arguments, calibration=samples, min_sqnr=200).report is None
    assert (tmp_path / "out-failed.html").read_text() == "mine"


def test_a_fit_that_places_nothing(show, tmp_path):
    page = show(opfit.fit(example(MODEL)[0], "sima", tmp_path / "out", host=["*"]))
    assert page.inner_text(".note.host p") == "Kept on the host by --host *."


def test_open_shapes_and_several_models(show):
    opened = example(HOSTED)[0]
    opened.graph.name = "open"
    opened.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    page = show([opfit.check(each, "synap") for each in (example(MODEL)[0], opened)])
    assert page.inner_text("h1").startswith("2 models")
    page.click("tr[data-subject]:has-text('open on synap')")
    assert texts(page, ".command code") == ["opfit fit open -t synap --shape x=SIZE,4,8,8"]
    assert texts(page, "[data-name=Time] p") == ["There is no estimate: some sizes are open."]
    assert page.inner_text(".cure p") == "Pin the shapes, to look for one."


def test_each_variant_has_its_own_figures_and_keeps_the_chosen_node(show, tmp_path):
    model = example(MODEL)[0]
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    result = opfit.fit(model, "synap", tmp_path / "out", dims={"width": (8, 512)})
    page = show(path=Path(result.report))
    assert texts(page, "tr[data-subject] b") == list(result.variants)
    page.press(".area", "Home")
    for (name, variant), width in zip(result.variants.items(), (8, 512), strict=True):
        page.click(f"tr[data-subject]:has(b:text-is('{name}'))")
        assert duration(variant.after.estimate.milliseconds) in texts(page, ".tile b")
        assert (chosen(page), f"[1,4,8,{width}]" in page.inner_text("#inspector")) == ("stem", True)
    assert page.evaluate(AUDIT) == []


def test_a_finding_in_a_subgraph_is_shown_at_its_owner(show):
    model = parsed("""(float[1,4,8,8] x, bool c) => (float[1,4,8,8] y) {
        y = If(c) <
            then_branch = t () => (float[1,4,8,8] p) { p = Tan(x) },
            else_branch = e () => (float[1,4,8,8] q) { q = Relu(x) }>
    }""")
    page = show(opfit.check(model, "sima"))
    page.click(".row:has-text('Tan')")
    page.reload()
    assert (chosen(page), page.inner_text(".flow .tier:nth-of-type(2) b")) == ("p", "If")
    assert page.inner_text(".broken dd") == "Tan"


def test_markup_in_names_stays_text(show, tmp_path):
    name = "</script><!--<img src=x onerror=console.log(1)>&amp;\"'#%"
    model = example(MODEL)[0]
    model.graph.name = name.replace("/", "")
    model.graph.node[1].name = model.graph.output[0].name = model.graph.node[3].output[0] = name
    page = show(opfit.fit(model, "rml-directml", tmp_path / "out", host=["HardSwish"]))
    assert chosen(page) == name
    assert page.inner_text("h1").startswith(model.graph.name)
    assert page.inner_text("[data-name=Verification] td") == name
    page.press(".area", "End")
    page.reload()
    assert (chosen(page), page.locator("img").count()) == (f"{name}_1", 0)


def test_a_model_without_nodes(show):
    model = example("x[2] | y = Identity(x)")[0]
    assert show(opfit.check(model, "sima")).inner_text("#findings") == "Every node passes."
