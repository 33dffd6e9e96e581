import random
import struct
from dataclasses import astuple, replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

import firstword
from firstword.errors import FirstwordError
from firstword.serving.assembly import build_runtime
from firstword.serving.models.checkpoint import GenerationDefaults
from firstword.serving.models.gguf.reader import read_contents
from firstword.serving.models.loading import load_checkpoint
from firstword.settings import Settings
from firstword.units import format_size
from tests.models.refusals import open_model, refusal
from tests.models.toy_gguf import write_gguf
from tests.models.toy_models import (
    TOLERANCES,
    assert_same_weights,
    our_logits,
    their_logits,
    worst_error,
)
from tests.models.toy_tokenizers import END, END_OF_TURN, KINDS, TEMPLATE, byte_level


@pytest.fixture
def llama(toy, tmp_path):
    return lambda **options: write_gguf(toy("llama-2")[0], tmp_path / "model.gguf", **options)


@pytest.mark.parametrize(
    "name",
    ["llama-2", "llama-3", "mistral-0.3", "qwen2", "qwen3-yarn", "phi-3", "phi-4-mini", "gemma-3"],
)
def test_logits_are_those_of_the_model_that_was_converted(toy, tmp_path, name):
    model, _ = toy(name)
    checkpoint = load_checkpoint(str(write_gguf(model, tmp_path / "model.gguf")))
    assert worst_error(our_logits(checkpoint, "f32"), their_logits(model)) < TOLERANCES["f32"]


def facts(model):
    def flat(value):
        return [x for item in value for x in flat(item)] if isinstance(value, tuple) else [value]

    return flat(astuple(replace(load_checkpoint(str(model)).architecture, family="")))


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        *((name, False) for name in ("smollm3", "granite", "granite-moe", "ministral-3")),
        *((name, False) for name in ("qwen3-moe", "mixtral", "gpt-oss", "gemma-4-e2b")),
        *((name, False) for name in ("deepseek-v3", "glm-4.7-flash")),
        *((name, True) for name in ("deepseek-v3", "gemma-4-moe")),
    ],
)
def test_a_file_has_the_architecture_and_the_weights_of_its_folder(toy, tmp_path, name, fused):
    model, folder = toy(name)
    path = write_gguf(model, tmp_path / "model.gguf", fused=fused)
    # A file's numbers are float32.
    close = [pytest.approx(x, rel=1e-6) if isinstance(x, float) else x for x in facts(folder)]
    assert facts(path) == close
    assert_same_weights(path, folder, batch_rows=100)


@pytest.mark.parametrize("quantization", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_quantized_weights_are_read_as_the_file_has_them(toy, tmp_path, quantization):
    model, kind = toy("phi-3")[0], GGMLQuantizationType[quantization]
    path = write_gguf(model, tmp_path / "model.gguf", quantization=kind)
    fused = model.model.layers[1].self_attn.qkv_proj.weight.detach().numpy()
    keys = gguf.dequantize(gguf.quantize(fused, kind), kind)[192:384]
    with load_checkpoint(str(path)).weights.open() as weights:
        np.testing.assert_array_equal(weights.read("layers.1.key", 5, 70), keys[5:70])


def test_llamas_rows_come_back_in_order_from_any_range(toy, llama):
    queries = toy("llama-2")[0].model.layers[0].self_attn.q_proj.weight.detach().numpy()
    with load_checkpoint(str(llama())).weights.open() as weights:
        np.testing.assert_array_equal(weights.read("layers.0.query", 37, 131), queries[37:131])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama-2", "byte-level"),
        ("llama-2", "llama-2"),
        ("llama-2", "gemma"),
        ("gemma-4-moe", "gemma"),
    ],
)
def test_the_tokenizer_is_the_one_that_was_converted(toy, tmp_path, name, kind):
    original = KINDS[kind]()
    path = write_gguf(toy(name)[0], tmp_path / "model.gguf", tokenizer=original)
    rebuilt = load_checkpoint(str(path)).tokenizer
    words = st.sampled_from(
        ["the", "The first", " ", "  ", "\n", "<|end|>", "isn't", "other", "20"]
    )

    @given(st.lists(words | st.text(max_size=3)).map("".join))
    def check(text):
        assert rebuilt.encode(text).ids == original.encode(text).ids

    check()


def test_metadata_is_what_the_library_reads_on_its_own(llama):
    path = llama(tokenizer=KINDS["llama-2"]())
    theirs = {
        name: field.contents()
        for name, field in gguf.GGUFReader(path).fields.items()
        if not name.startswith("GGUF.")
    }
    assert read_contents([path]).metadata.values == theirs


def test_the_template_the_end_tokens_and_the_defaults_come_from_the_file(llama):
    def amend(writer):
        writer.add_eot_token_id(3)
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(20)

    checkpoint = load_checkpoint(str(llama(amend=amend)))
    assert checkpoint.chat_template.endswith(TEMPLATE)
    assert checkpoint.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert checkpoint.end_tokens == {END, 3, END_OF_TURN}
    assert checkpoint.defaults == GenerationDefaults(temperature=0.5, top_k=20)


def test_gemma_ends_on_a_turn_and_not_on_html(llama):
    tokenizer = byte_level()
    tokenizer.add_tokens([AddedToken("</s>", special=False), "<turn|>", "<|tool_response>"])
    path = llama(tokenizer=tokenizer, amend=lambda writer: writer.add_eos_token_id(END_OF_TURN))
    ends = {tokenizer.id_to_token(token) for token in load_checkpoint(str(path)).end_tokens}
    assert ends == {"<|end|>", "<turn|>", "<|tool_response>"}


def test_deepseeks_words_are_cut_by_its_own_rule(llama):
    path = llama(amend=lambda writer: writer.add_tokenizer_pre("deepseek-v3"))
    text = "It's 12345\u4e2d\u6587ok (x)!\n"
    cuts = load_checkpoint(str(path)).tokenizer.pre_tokenizer.pre_tokenize_str(text)
    words = ["It", "'s", " ", "123", "45", "\u4e2d\u6587", "ok", " (", "x", ")!\n"]
    assert [text[start:stop] for _, (start, stop) in cuts] == words


def test_an_engine_answers_from_a_file_as_from_its_folder_whatever_its_name(toy, llama, tmp_path):
    def answer(model):
        with firstword.Engine(model, precision="f32", threads=1, cache_memory="9MB") as engine:
            reply = engine.generate("Hello", max_tokens=8, temperature=0)
            return reply.prompt_tokens, reply.output_tokens, reply.text

    assert answer(llama().rename(tmp_path / "sha256-0123")) == answer(toy("llama-2")[1])


@pytest.mark.parametrize(("quantization", "grows"), [("Q4_0", True), ("F16", False)])
def test_start_up_says_when_packing_outgrows_the_file(toy, tmp_path, quantization, grows):
    kind = GGMLQuantizationType[quantization]
    path = write_gguf(toy("phi-4-mini")[0], tmp_path / "model.gguf", quantization=kind)
    runtime = build_runtime(Settings(model=str(path), threads=1, cache_bytes=9_000_000))
    runtime.close()
    said = f"more than their file's {format_size(path.stat().st_size)}. --precision q4"
    assert [said in note for note in runtime.notes] == [True] * grows


def test_a_split_model_is_found_from_any_part_and_needs_them_all(toy, llama, tmp_path):
    llama(split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    ours = our_logits(load_checkpoint(str(second)), "f32")
    assert worst_error(ours, their_logits(toy("llama-2")[0])) < TOLERANCES["f32"]
    third.unlink()
    assert third.name in refusal(first)
    assert "its name must end like" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "kind", "named"),
    [
        ("general.architecture", "mamba", "STRING", "'mamba', which is not supported"),
        ("general.type", "adapter", "STRING", "not a whole model"),
        ("llama.expert_count", 8, "UINT32", "lacks llama.expert_used_count"),
        ("llama.final_logit_softcapping", 30.0, "FLOAT32", "final_logit_softcapping is 30.0"),
        ("llama.block_count", 2**30, "UINT32", "from 1 to 1024"),
        ("llama.embedding_length", "wide", "STRING", "llama.embedding_length is 'wide'"),
        ("llama.embedding_length", 128, "UINT32", "has the shape"),
        ("llama.rope.scaling.type", "spiral", "STRING", "'spiral', which is not supported"),
        ("tokenizer.ggml.model", "rwkv", "STRING", "'rwkv', which is not supported"),
        ("tokenizer.ggml.pre", "chameleon", "STRING", "'chameleon', which is not supported"),
        ("tokenizer.ggml.merges", ["no such"], "ARRAY", "merges 'no' and 'such'"),
        ("tokenizer.ggml.bos_token_id", 9999, "UINT32", "bos_token_id is 9999"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(llama, key, value, kind, named):
    path = llama(amend=lambda writer: writer.add_key_value(key, value, GGUFValueType[kind]))
    assert named in refusal(path)


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("deepseek-v3", "expert_gating_func", 1, "DeepSeek-V2's softmax routing"),
        ("deepseek-v3", "attention.temperature_scale", 0.1, "temperature_scale is 0.1"),
        ("granite", "rope.scaling.finetuned", False, "Granite without RoPE"),
        ("gemma-4-moe", "attention.head_count_kv", [2, 1, 1], "must be a list of 2"),
        ("gemma-4-moe", "attention.key_length", 640, "rope_freqs"),
        ("mixtral", "expert_used_count", 5, "from 1 to 4"),
    ],
)
def test_a_familys_option_that_cannot_be_run_is_refused(toy, tmp_path, name, key, value, named):
    def amend(writer):
        writer.add_key_value(f"{writer.arch}.{key}", value, GGUFValueType.get_type(value))

    assert named in refusal(write_gguf(toy(name)[0], tmp_path / "model.gguf", amend=amend))


@pytest.mark.parametrize("kept_bytes", [0, 3, 30, 2000, 20_000, -100])
def test_a_file_cut_short_is_refused(llama, kept_bytes):
    path = llama()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert "cut short or damaged" in refusal(path)


def test_a_list_that_claims_to_be_endless_is_refused(llama):
    content = bytearray((path := llama()).read_bytes())
    key = b"tokenizer.ggml.tokens"
    struct.pack_into("<Q", content, content.index(key) + len(key) + 8, 2**60)
    path.write_bytes(content)
    assert "longer than the file" in refusal(path)


def test_damage_anywhere_in_the_header_is_harmless_or_refused(llama):
    whole, chance, refused = (path := llama()).read_bytes(), random.Random(0), 0
    header_bytes = gguf.GGUFReader(path).data_offset
    for _ in range(60):
        with path.open("r+b") as file:
            file.write(whole[:header_bytes])
            file.seek(chance.choice([chance.randrange(600), chance.randrange(header_bytes)]))
            file.write(chance.randbytes(1))
        try:
            open_model(path)
        except FirstwordError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("quantization", ["MXFP4", "Q4_K", "Q6_K"])
def test_any_blocks_are_read_as_the_library_reads_them(llama, quantization):
    kind = GGMLQuantizationType[quantization]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(256, size=(3, 5, 512 // block * block_bytes))
    stored = np.uint8(np.where(stored & 0x7C == 0x7C, 0x3C, stored))  # No scale is infinite.
    path = llama(amend=lambda writer: writer.add_tensor("more", stored, raw_dtype=kind))
    with np.errstate(over="ignore"):
        ours = read_contents([path]).tensors["more"].rows(2, 13)
        np.testing.assert_array_equal(ours, gguf.dequantize(stored, kind).reshape(15, 512)[2:13])


def test_gemma_4_gets_its_bos_whatever_the_file_says(toy, tmp_path):
    def without(writer):
        writer.add_add_bos_token(False)

    model, path = toy("gemma-4-moe")[0], tmp_path / "model.gguf"
    found = load_checkpoint(str(write_gguf(model, path, tokenizer=KINDS["gemma"](), amend=without)))
    assert found.tokenizer.encode("the").tokens[0] == found.named_tokens["bos_token"]


def test_a_size_may_be_listed_for_each_layer(toy, tmp_path):
    def listed(writer):
        writer.add_head_count_kv([2, 2])

    model, folder = toy("granite")
    path = write_gguf(model, tmp_path / "model.gguf", amend=listed)
    assert_same_weights(path, folder)


def test_a_header_that_claims_countless_entries_is_refused_at_once(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60))
    assert f"claims {2**60} settings" in refusal(path)


def test_a_kind_of_tensor_that_cannot_be_read_is_named(llama):
    path = llama(amend=lambda writer: writer.add_tensor("blk.0.x", np.ones(4, np.int16)))
    assert "is I16, which the gguf library cannot read" in refusal(path)
    assert load_checkpoint(str(path)).architecture.layers  # Which is all that `estimate` needs.
