"""report.html in a real headless Chromium."""

import shutil

import numpy as np
import pytest
from graphs import example
from models import model as parsed

import opfit

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MODEL = """x[1,4,8,8] #w[4,4,1,1] |
    stem = Conv(x, w) swish = HardSwish(stem) squash = Sigmoid(swish) head = Conv(squash, w)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's report. The test fails on any console message, error or request."""
    page, noise = browser.new_page(), []
    path = tmp_path / "page.html"
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", lambda error: noise.append(error.stack))
    page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))

    def open_report(result):
        opfit.write_report(result, path)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert noise == []


def chosen(page):
    return page.inner_text("#inspector .full-name")


def test_a_fit_shows_before_and_after_and_what_a_node_became(show, tmp_path):
    page = show(opfit.fit(example(MODEL)[0], "rml-directml", tmp_path / "out"))
    assert page.inner_text("h1") == "g on rml-directml: fits"
    assert page.locator(".tile dd").first.inner_text() == "3 → 1"
    assert (chosen(page), page.inner_text(".fate")) == ("swish", "cured")
    assert page.locator(".flow .node b").all_inner_texts() == ["Conv", "HardSwish", "Sigmoid"]
    assert page.get_attribute(".broken a", "href").startswith("https://")
    assert page.inner_text(".lineage h4") == "Rewritten to"
    page.click(".lineage .node:has-text('Mul')")
    assert page.inner_text(".tabs [aria-current=true]") == "After fit"
    assert page.locator(".lineage .node b").all_inner_texts() == ["HardSwish"]


def test_search_filters_and_clicks(show):
    page = show(opfit.check(example(MODEL)[0], "rml-directml", deny=["Sigmoid"]))
    assert page.locator(".cause").count() == 2
    page.fill("input", "SQUASH")
    assert page.locator(".row code").all_inner_texts() == ["squash"]
    page.click(".row")
    assert chosen(page) == "squash"
    page.click(".flow .tier:last-child .node")
    assert chosen(page) == "head"
    page.click(".tools .badge.unsupported")
    assert page.inner_text(".causes") == "Nothing matches."
    page.fill("input", "conv")
    assert page.locator(".row code").all_inner_texts() == ["stem", "head"]


def test_the_matrix_ranks_targets_and_chooses_one(show):
    page = show(opfit.check(example(MODEL)[0], ["rml-mps", "snpe"]))
    assert page.locator("tr[data-view] b").all_inner_texts() == ["snpe", "rml-mps"]
    assert page.inner_text(".causes") == "Every node passes."
    page.click("tr[data-view]:has-text('rml-mps')")
    assert (page.inner_text(".map b"), chosen(page)) == ("rml-mps", "swish")


def test_markup_in_names_stays_text(show, tmp_path):
    name = "</script><!--<img src=x onerror=console.log(1)>&amp;\"'"
    model = example(MODEL)[0]
    model.graph.name = name.replace("/", "")
    model.graph.node[1].name = model.graph.output[0].name = model.graph.node[3].output[0] = name
    page = show(opfit.fit(model, "rml-directml", tmp_path / "out", host=["HardSwish"]))
    assert chosen(page) == name
    assert page.inner_text("h1").startswith(model.graph.name)
    assert page.inner_text("section:has(h2:text('Verification')) td") == name
    assert page.locator("img").count() == 0


def test_one_bad_node_in_ten_thousand_can_be_seen_and_clicked(show):
    ops = ["Tan" if index == 5000 else "Relu" for index in range(10_000)]
    nodes = " ".join(f"t{index + 1} = {op}(t{index})" for index, op in enumerate(ops))
    page = show(opfit.check(example(f"t0[1,4,2,2] | {nodes}")[0], "sima"))
    assert page.locator("body *").count() < 400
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
    assert page.inner_text(".map .range").endswith("of 10,000 nodes")
    page.click("text=Show all")
    assert page.inner_text(".map .range") == "10,000 nodes"


def test_a_quantized_fit_plots_each_layer(show, tmp_path):
    samples = {"x": np.random.default_rng(0).standard_normal((16, 1, 4, 8, 8), np.float32)}
    result = opfit.fit(example(MODEL)[0], "snpe-htp", tmp_path / "out", calibration=samples)
    page, layers = show(result), result.quantization.layers
    assert page.locator(".plot circle").count() == len(layers)
    page.locator(".plot circle").last.click(force=True)
    assert f"Own {layers[-1].own_sqnr:.1f} dB" in page.text_content("#tip")
    assert chosen(page) == layers[-1].name


def test_a_finding_in_a_subgraph_is_shown_at_its_owner(show):
    model = parsed("""(float[1,4,8,8] x, bool c) => (float[1,4,8,8] y) {
        y = If(c) <
            then_branch = t () => (float[1,4,8,8] p) { p = Tan(x) },
            else_branch = e () => (float[1,4,8,8] q) { q = Relu(x) }>
    }""")
    page = show(opfit.check(model, "sima"))
    page.click(".row:has-text('Tan')")
    assert (chosen(page), page.inner_text(".chosen b")) == ("p", "If")
    assert page.inner_text(".broken dd") == "Tan"


def test_a_model_without_nodes(show):
    model = example("x[2] | y = Identity(x)")[0]
    assert show(opfit.check(model, "sima")).inner_text(".causes") == "Every node passes."
