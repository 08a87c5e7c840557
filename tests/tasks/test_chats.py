import json
import re
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from hf_calib.recipes import language_model
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_calib.data.collator import filled_rows
from hf_calib.errors import InputError
from hf_calib.io.tables import nested_cell
from hf_calib.tasks.chats import Chat, ChatTokenizer, tokenise_chats
from hf_calib.tasks.corpus import read_corpus

TURNS = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["Two and two?", "Four.", "Four.", "Yes, four."], strict=True)
]
FAMILIES = (
    "smollm2 llama3 llama3_1 llama3_2 qwen2 qwen2_5 qwen3_instruct_2507 gemma gemma3 mistral mistral_v3 phi4 cohere"
)


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def tokenizer_for(text):
    """A token for each byte, and for each marker in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters.add_special_tokens(sorted({*re.findall(r"<[|｜]\w+[|｜]>|<\w+_of_turn>|\[/?INST\]", text)}))
    return PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>", eos_token="</s>", chat_template=text)


def learned(chats, chat):
    tokens, mask = chats.with_mask(chat)
    return chats.tokenizer.decode(np.array(tokens)[mask])


@pytest.mark.parametrize("family", FAMILIES.split())
@pytest.mark.parametrize("turns", [TURNS[:2], TURNS, TURNS[:3]], ids=len)
def test_masks_equal_those_of_trl(family, turns):
    """TRL has each model's own template, which marks nothing, and a copy to which it added markers."""
    assert "endgeneration" not in template(family)
    marked = tokenizer_for(template(f"{family}_training"))
    expected = marked.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True)
    plain = tokenizer_for(template(f"{family}_training"))
    plain.chat_template = template(family)
    for tokenizer in (plain, marked):
        tokens, mask = ChatTokenizer(tokenizer).with_mask(Chat(turns))
        assert (tokens, mask.astype(int).tolist()) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize(
    ("family", "system", "expected"),
    [
        ("qwen3", False, "Four.<|im_end|>\n<think>\n\n</think>\n\nYes, four.<|im_end|>\n"),
        ("phi3", False, "Four.<|end|>\nYes, four.<|end|>\n</s>"),
        ("glm4moe", False, "\n<think></think>\nFour.<|user|>\n<think></think>\nYes, four.<|user|>"),
        ("llama3_1_v2", True, "Four.<|eot_id|>Yes, four.<|eot_id|>"),
    ],
)
def test_templates_with_ways_of_their_own(family, system, expected):
    chat = Chat([{"role": "system", "content": "Be brief."}] * system + TURNS)
    assert learned(ChatTokenizer(tokenizer_for(template(family))), chat).replace(" ", "") == expected.replace(" ", "")


def test_a_system_prompt_that_moves_to_the_last_question_is_not_learned():
    text = (
        "{% for turn in messages[1:] %}{% if turn.role == 'user' %}[INST]{% if loop.last %}{{ messages[0].content }}"
        "{% endif %}{{ turn.content }}[/INST]{% else %}{{ turn.content }}</s>{% endif %}{% endfor %}"
    )
    chat = Chat([{"role": "system", "content": "Be brief."}, *TURNS])
    assert learned(ChatTokenizer(tokenizer_for(text)), chat) == "Four.</s>Yes, four.</s>"


@pytest.mark.parametrize("name", ["llama3", "llama3_training"])
def test_a_turn_of_weight_0_is_not_learned(name):
    chat = Chat([TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]])
    assert learned(ChatTokenizer(tokenizer_for(template(name))), chat) == "Yes, four.<|eot_id|>"


def test_a_tool_call_is_learned_and_its_result_is_not():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [TURNS[0], {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "444"}]
    text = learned(ChatTokenizer(tokenizer_for(template("qwen2_5"))), Chat([*turns, TURNS[1]]))
    assert text == '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call><|im_end|>\nFour.<|im_end|>\n'


def test_an_end_token_outside_the_markers_is_learned():
    text = (
        "{% for turn in messages %}<|start|>{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}"
        "{% endgeneration %}{% else %}{{ turn.content }}{% endif %}<|stop|>{% endfor %}"
    )
    assert learned(ChatTokenizer(tokenizer_for(text)), Chat(TURNS)) == "Four.<|stop|>Yes, four.<|stop|>"


def test_an_answer_that_is_cut_away_is_named(caplog):
    chats = ChatTokenizer(tokenizer_for(template("llama3")))
    long = [{"role": "user", "content": "a" * 100}, TURNS[1]]
    rows = Dataset.from_dict({"chat": [json.dumps(Chat(turns)) for turns in (TURNS[:2], TURNS[:2], long)]})
    needed = len(chats.tokens(Chat(long)))
    tokenise_chats(rows, "train", chats, 60)
    assert re.search(rf"in 1 of the 3 conversations .* number 3\. .* --block_size {needed}\.", caplog.text)
    with pytest.raises(InputError, match="in 3 of the 3 conversations the answer is cut away"):
        tokenise_chats(rows, "train", chats, 10)


def read(path):
    rows = read_corpus(language_model.Options(train_file=str(path))).tables["train"]
    return [Chat.from_text(text).messages for text in rows["chat"]]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"conversations": [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in TURNS]},
        {"instruction": "Four.", "input": "", "output": "Yes, four.", "history": [["Two and two?", "Four."]]},
    ],
    ids=["messages", "sharegpt", "alpaca"],
)
def test_each_form_of_a_chat_reads_alike(tmp_path, row, suffix):
    table, path = pd.DataFrame([row]), tmp_path / f"chats.{suffix}"
    if "json" in suffix:
        table.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        getattr(table, f"to_{suffix}")(path)
    assert read(path) == [TURNS]


def test_an_instruction_takes_its_input_and_system_prompt(tmp_path):
    (path := tmp_path / "rows.csv").write_text("system,instruction,input,output\nBe brief.,Add.,2 and 2,4\n")
    assert [turn["content"] for turn in read(path)[0]] == ["Be brief.", "Add.\n\n2 and 2", "4"]


def test_numbers_in_a_tool_call_stay_numbers(tmp_path):
    turns = [
        TURNS[0],
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": {"a": 2, "b": "2"}}}],
        },
    ]
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    assert read(path) == [turns]


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        (TURNS[:1], "never speaks"),
        ([{"role": "narrator", "content": "a"}], "'narrator'"),
        ("Hello", "no list of turns"),
    ],
)
def test_a_faulty_chat_is_named(tmp_path, messages, fault):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in (TURNS, messages)))
    with pytest.raises(InputError, match=f"conversation 2: .*{fault}"):
        read(path)


def test_a_file_with_text_and_chats_is_asked_about(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": TURNS, "text": "a"}))
    with pytest.raises(ValueError, match="--text_column text, or with --messages_column messages"):
        read_corpus(language_model.Options(train_file=str(path)))
    data = read_corpus(language_model.Options(train_file=str(path), messages_column="messages"))
    assert "chat" in data.tables["train"].column_names


@pytest.mark.parametrize("write", [json.dumps, repr, lambda items: str(np.array(items))])
def test_a_list_in_a_cell(write):
    assert nested_cell(write(["a b", "it's", "c"])) == ["a b", "it's", "c"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_places_each_document_once_and_leaves_no_two_rows_that_fit_in_one(lengths):
    rows = filled_rows(lengths, 20)
    sizes = sorted(sum(lengths[document] for document in row) for row in rows)
    assert sorted(document for row in rows for document in row) == list(range(len(lengths)))
    assert sizes[-1] <= 20
    assert len(sizes) == 1 or sizes[0] + sizes[1] > 20
