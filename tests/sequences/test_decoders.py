import json

import numpy as np
import onnx
import pytest
from models import model, normal

import opfit
from opfit.api.generate import perplexity
from opfit.cli import execute
from opfit.examples.sequences import decoder_model, lines, tokenizer_json
from opfit.samples.text import Tokenizer
from opfit.session import Session

CONTEXT, PREFILL = 22, 4
TOKENS = np.random.default_rng(0).integers(0, 27, CONTEXT).tolist()


def logits_of(original, tokens):
    """Of every token, from one run with an empty cache."""
    count, feeds = len(tokens), {}
    for entry in original.graph.input:
        sizes = [dim.dim_value for dim in entry.type.tensor_type.shape.dim]
        feeds[entry.name] = np.zeros([1, *sizes[1:]], np.float32)
    feeds["input_ids"], feeds["position_ids"] = np.array([tokens]), np.arange(count)[None]
    feeds["attention_mask"] = np.ones((1, count), np.int64)
    return Session(original.SerializeToString()).run(feeds)["logits"][0]


def greedy(original, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(original, tokens)[-1].argmax()))
    return tuple(tokens[len(prompt) :])


def grouped_query(window=-1):
    """As onnxruntime's model builder writes it, with packed weights."""
    past = "float[batch, 2, past, 16] past_{0}"
    text = f"""(int64[batch, length] input_ids, int64[batch, total] attention_mask,
        {past.format("key")}, {past.format("value")})
        => (float[batch, length, 27] logits, float[batch, 2, total, 16] present_key,
        float[batch, 2, total, 16] present_value) <int64 one = {{1}}, int64[1] second = {{1}}> {{
        seen = ReduceSum(attention_mask, second) less = Sub(seen, one) last = Cast<to = 6>(less)
        shape = Shape(attention_mask) keys = Gather(shape, one) all = Cast<to = 6>(keys)
        x = Gather(table, input_ids)
        qkv = com.microsoft.MatMulNBits<K = 64, N = 128, bits = 4, block_size = 32>
        (x, codes, scales)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4,
            kv_num_heads = 2, do_rotary = 1, local_window_size = {window}>
            (qkv, "", "", past_key, past_value, last, all, cos, sin)
        logits = MatMul(y, head) }}"""
    angles = np.outer(np.arange(32), 0.5 ** np.arange(8)).astype(np.float32)
    codes = np.random.default_rng(0).integers(0, 256, (128, 2, 16), np.uint8)
    weights = {"table": normal(27, 64), "head": normal(64, 27), "codes": codes}
    scales = np.full(256, 0.03, np.float32)
    return model(text, scales=scales, cos=np.cos(angles), sin=np.sin(angles), **weights)


def merged(plain):
    """Both branches are the decoder with a past, as far as a test can tell."""
    graph, result = plain.graph, onnx.ModelProto()
    result.CopyFrom(plain)
    branch = onnx.helper.make_graph(graph.node, "branch", [], graph.output)
    inner = onnx.compose.add_prefix_graph(branch, "in_", rename_edges=False, rename_outputs=True)
    names = [entry.name for entry in graph.output]
    choice = onnx.helper.make_node(
        "If", ["use_cache_branch"], names, then_branch=inner, else_branch=inner
    )
    result.graph.ClearField("node")
    result.graph.node.append(choice)
    result.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    return result


def fitted(original, target, folder, **options):
    result = opfit.fit(original, target, folder, context=CONTEXT, prefill=PREFILL, **options)
    assert result.fits, result.failure
    assert not [warning for warning in result.warnings if "on its own" in warning]
    return result


@pytest.mark.parametrize(
    ("original", "target"),
    [
        (decoder_model(), "snpe-htp"),
        (decoder_model(), "sima"),
        (decoder_model(layers=1), "rml-directml"),
        (decoder_model(rotary=False), "synap"),
        (grouped_query(), "spacemit"),
        (grouped_query(window=6), "snpe-htp"),
    ],
    ids=["rotary", "rotary as images", "rotary by head", "learned", "fused", "fused window"],
)
def test_float_tokens_are_the_originals(tmp_path, original, target):
    fitted(original, target, tmp_path / "out")
    for length in (1, PREFILL - 1, PREFILL, 3 * PREFILL + 1, CONTEXT - 1):
        count = min(4, CONTEXT - length + 1)
        made = opfit.generate(tmp_path / "out", TOKENS[:length], max_tokens=4)
        assert made.tokens == greedy(original, TOKENS[:length], count)
        assert made.ended_by == ("max tokens" if count == 4 else "context")


def test_a_merged_decoder_takes_the_branch_with_a_past(tmp_path):
    original = decoder_model(rotary=False, layers=1)
    fitted(merged(original), "spacemit", tmp_path / "out")
    assert opfit.generate(tmp_path / "out", TOKENS[:9], max_tokens=3).tokens == greedy(
        original, TOKENS[:9], 3
    )


def test_a_merged_decoder_without_a_context_is_told_its_switch(tmp_path):
    dims = {"batch": 1, "length": 2, "past": 3}
    result = opfit.fit(merged(decoder_model(layers=1)), "sima", tmp_path / "out", dims=dims)
    assert "--value use_cache_branch=true" in result.next_step


def test_cross_attention_is_prepared_once(tmp_path):
    step = """x = Gather(table, input_ids) k = Unsqueeze(x, second) own = Concat<axis = 2>(past, k)
        keys = Transpose<perm = [0, 1, 3, 2]>(own) s = MatMul(k, keys) p = Softmax(s)
        y = MatMul(p, own)
        cross = {} heard = Transpose<perm = [0, 1, 3, 2]>(cross) t = MatMul(y, heard) u = Softmax(t)
        v = MatMul(u, cross) z = Squeeze(v, second) out = MatMul(z, head)"""
    first = "projected = MatMul(audio, w) " + step.format("Unsqueeze(projected, second)")
    later = step.format('Identity("past.encoder")')
    text = f"""(int64[batch, 1] input_ids, float[batch, 5, 8] audio, float[batch, 1, n, 8] past,
        float[batch, 1, frames, 8] "past.encoder", bool[1] use_cache_branch)
        => (float[batch, 1, 27] logits, float[batch, 1, m, 8] present,
        float[batch, 1, frames, 8] "present.encoder") <int64[1] second = {{1}}> {{
        logits, present, "present.encoder" = If(use_cache_branch) <
            then_branch = later () => (float[] out, float[] own, float[] cross) {{ {later} }},
            else_branch = first () => (float[] out, float[] own, float[] cross) {{ {first} }}> }}"""
    original = model(
        text.replace("float[] ", ""), table=normal(27, 8), w=normal(8, 8), head=normal(8, 27)
    )
    result = opfit.fit(original, "spacemit", tmp_path / "out", context=CONTEXT)
    assert list(result.variants) == ["prepare", "decode"] and result.verification.sqnr > 90
    answers = {
        opfit.generate(tmp_path / "out", [1, 2], inputs=normal(1, 5, 8, seed=seed)).tokens
        for seed in range(3)
    }
    assert len(answers) > 1
    with pytest.raises(opfit.OpfitError, match="also takes 'audio'"):
        opfit.generate(tmp_path / "out", [1, 2])

    samples = {"input_ids": np.resize(TOKENS, (12, 1, 7)), "audio": normal(12, 1, 5, 8) / 4}
    options = {"precision": "a16", "calibration": samples, "min_sqnr": 10}
    result = opfit.fit(original, "snpe-htp", tmp_path / "out", context=CONTEXT, **options)
    assert [each.quantization.passed for each in result.variants.values()] == [True, True]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder")
    (path / "tokenizer.json").write_text(tokenizer_json())
    (path / "text.txt").write_text(lines(12))
    options = {"tokenizer": path / "tokenizer.json", "calibration": path / "text.txt"}
    return path / "out", fitted(
        decoder_model(), "snpe-htp", path / "out", precision="a16", **options
    )


def test_steps_give_only_new_rows_and_the_last_logits(quantized):
    plan = json.loads((quantized[0] / "plan.json").read_text())
    assert plan["format"] == 2
    assert sorted(i for each in plan["variants"] for i in each["stages"]) == [0, 1, 2, 3]
    for variant, rows in zip(plan["variants"], (PREFILL, 1), strict=True):
        shapes = [tensor["shape"] for tensor in variant["outputs"]]
        assert shapes == [[1, 1, 31], *[[1, 1, rows, 8]] * 4]


def test_both_steps_hold_a_cache_in_one_encoding(quantized):
    encodings = set()
    for path in quantized[0].glob("stages/*.q.onnx"):
        graph = onnx.load(path).graph
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        ends = [n for n in graph.node if "past_1_key" in n.input or "present_1_key.new" in n.output]
        assert len(ends) == 2
        encodings |= {tuple(stored[name].item() for name in node.input[1:]) for node in ends}
    assert len(encodings) == 1


def test_perplexity_is_the_originals_in_float_and_near_it_quantized(quantized, tmp_path):
    (folder, result), text = quantized, ["the cat sat.", "on a mat"]
    (tmp_path / "text.txt").write_text("\n".join(text))
    losses = []
    for tokens in map(Tokenizer(folder / "tokenizer.json").prompt, text):
        logits = logits_of(decoder_model(), tokens)[:-1]
        losses += [np.logaddexp.reduce(row) - row[x] for row, x in zip(logits, tokens[1:])]
    exact = perplexity(folder, tmp_path / "text.txt", quantized=False)
    assert exact == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert 0 < abs(perplexity(folder, tmp_path / "text.txt") / exact - 1) < 0.02
    assert result.quantization.task.perplexity and result.quantization.streamed_steps


def test_the_command_prints_tokens_and_text_and_refuses_a_long_prompt(quantized, capsys):
    command = ["generate", str(quantized[0]), "--float", "--max-tokens", "3", "--prompt"]
    assert execute([*command, "abc", "--format", "json"]) == 0
    printed, expected = json.loads(capsys.readouterr().out), greedy(decoder_model(), [1, 2, 3], 3)
    assert printed["tokens"] == list(expected)
    assert printed["text"] == Tokenizer(quantized[0] / "tokenizer.json").decode(expected)
    assert execute([*command, "a" * (CONTEXT + 1)]) == 2
    assert "longer than the context of 22" in " ".join(capsys.readouterr().err.split())


def test_decoding_stops_at_the_token_that_the_export_names(tmp_path):
    original = decoder_model(layers=1)
    onnx.save(original, tmp_path / "model.onnx")
    first = greedy(original, [1, 2], 1)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": first[0]}))
    fitted(tmp_path / "model.onnx", "spacemit", tmp_path / "out")
    made = opfit.generate(tmp_path / "out", [1, 2])
    assert (made.tokens, made.ended_by) == (first, "stop token")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefill": 4}, "Add --context"),
        ({"context": 8, "prefill": 8}, "no room for prefill"),
        ({"context": 100}, "cannot take 32 of 100 tokens"),
        ({"context": 8, "dims": {"past": 4}}, "length of the cache is fixed"),
        ({"context": 8, "calibration": "text.txt"}, "no tokenizer"),
    ],
)
def test_options_that_cannot_work_are_named(tmp_path, options, message):
    with pytest.raises(opfit.OpfitError, match=message):
        opfit.fit(decoder_model(layers=1), "sima", tmp_path / "out", **options)


def test_check_looks_at_a_prefill_step():
    result = opfit.check(decoder_model(), "spacemit", context=CONTEXT, prefill=PREFILL)
    assert not result.open_inputs and not result.states
    assert result.placement.accelerator_stages == 1


def test_run_gives_the_logits_of_every_token_but_the_padding(quantized):
    given = {"input_ids": [[*TOKENS[:5], 0, 0]], "attention_mask": [[1] * 5 + [0] * 2]}
    logits = opfit.run(quantized[0], given, quantized=False)["logits"]
    np.testing.assert_allclose(logits[0], logits_of(decoder_model(), TOKENS[:5]), atol=1e-4)


def test_a_prompt_gets_the_tokenizers_beginning_once_and_not_its_end(tmp_path):
    settings = json.loads(tokenizer_json())
    settings["post_processor"] = {"type": "BertProcessing", "cls": [".", 27], "sep": [",", 28]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert tokenizer.encode("ab") == ([27], [1, 2], [28])
    assert tokenizer.prompt("ab") == tokenizer.prompt(".ab") == [27, 1, 2]
    with pytest.raises(opfit.OpfitError, match="cannot read"):
        tokenizer.prompt("\udcff")
