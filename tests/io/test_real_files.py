"""The files that people have give what their clean forms give."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile
from hf_calib.recipes import classify_text, language_model, multiple_choice, tag_tokens, transcribe, translate
from lxml import etree

from hf_calib.errors import InputError
from hf_calib.io.bilingual import Xliff
from hf_calib.io.files import read_table
from hf_calib.io.flags import FileFormat
from hf_calib.tasks.chats import Chat
from hf_calib.tasks.class_data import read_labelled_texts
from hf_calib.tasks.corpus import read_corpus
from hf_calib.tasks.pairs import read_translations
from hf_calib.tasks.questions import read_questions
from hf_calib.tasks.recordings import read_speech
from hf_calib.tasks.tag_data import read_sentences

FIXTURES = Path(__file__).parents[1] / "fixtures"
FAULTS, STORED = FIXTURES / "faults", FIXTURES / "release_3"
LAYOUT = [{"text": ["text"], "label": ["label"]}]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_a_title_empty_rows_and_typed_cells(tmp_path):
    rows = [["Tickets of May"], [], ["Text", "Label"], ["late", 1.0], [], [0.1 + 0.2, 2], [datetime(2026, 5, 1), "x"]]
    path = workbook(tmp_path / "a.xlsx", notes=[["read me"]], tickets=rows)
    assert read_table(path, LAYOUT).to_dict() == {"text": ["late", "0.3", "2026-05-01"], "label": ["1", "2", "x"]}
    path = workbook(tmp_path / "b.xlsx", may=rows, june=[["text", "label"], ["lost", "y"]])
    with pytest.raises(InputError, match=r"'may', 'june'.*--sheet"):
        read_table(path, LAYOUT)
    assert read_table(path, LAYOUT, FileFormat(sheet="June"))["text"][:] == ["lost"]
    path.write_text("text,label")
    with pytest.raises(InputError, match="not a readable workbook"):
        read_table(path, LAYOUT)


def test_a_workbook_goes_through_predict_report_and_audit(tmp_path, say, run):
    table = pd.DataFrame({"text": ["a k", "b l", "c m", "=d"], "label": ["team_a", "team_b", "team_c", "team_a"]})
    table.to_csv(tmp_path / "in.csv", index=False)
    table[:3].to_excel(tmp_path / "in.xlsx", index=False)
    say("predict", STORED / "classes", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl")
    say("predict", STORED / "classes", tmp_path / "in.xlsx", "--output", tmp_path / "out.xlsx")
    expected, written = pd.read_json(tmp_path / "out.jsonl", lines=True)[:3], pd.read_excel(tmp_path / "out.xlsx")
    assert written.prediction.tolist() == expected.prediction.tolist()
    accuracy = run("report", tmp_path / "out.xlsx")["metrics"]["accuracy"]["value"]
    assert accuracy == pytest.approx((expected.prediction == expected.label).mean())
    assert run("audit", tmp_path / "in.csv", tmp_path / "in.xlsx")["overlaps"][0]["rows"] == 3


def test_columns_without_a_name_are_kept(tmp_path, say):
    say("predict", STORED / "classes", FAULTS / "header_with_empty_cells.csv", "--output", tmp_path / "out.csv")
    written, given = pd.read_csv(tmp_path / "out.csv"), pd.read_csv(FAULTS / "header_with_empty_cells.csv")
    pd.testing.assert_frame_equal(written[given.columns], given)


def test_tmx_by_any_code_of_its_languages():
    pairs = read_translations(translate.Options(train_file=str(FAULTS / "memory.tmx")), "en", "deu")["train"]
    assert pairs[1] == {"source": "Order 1 has left.", "target": "Bestellung 1 ist unterwegs."}
    with pytest.raises(InputError, match="de-DE, en-GB"):
        read_translations(translate.Options(train_file=str(FAULTS / "memory.tmx")), "en", "fr")


def test_xliff_keeps_inline_tags_and_what_people_translated(tmp_path):
    path = tmp_path / "filled.xlf"
    translations = [("Der <script>Hund</script> & Co.", True), ('Hallo {name}, <g id="b">Sichern</g>.', False)]
    path.write_bytes(Xliff(FAULTS / "strings.xlf").filled(translations, "de"))
    first, second = etree.parse(path).iter("{*}target")
    assert (first.text, len(first), first.get("state")) == (translations[0][0], 0, "translated")
    assert (second[0].get("id"), second[0].text, second.get("state")) == ("b", "Sichern", "needs-review-translation")
    assert Xliff(path).filled([("other", True)] * 2, "de") == path.read_bytes()
    pairs = read_translations(translate.Options(train_file=str(path)), "en", "de")["train"]
    assert pairs["target"][:] == [translations[0][0]]  # The second still needs review.

    path.write_text(
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" trgLang="de"><file id="f">'
        '<unit id="1"><segment><source>a b</source></segment></unit>'
        '<unit id="2" translate="no"><segment><source>c</source></segment></unit></file></xliff>'
    )
    assert [(each.id, each.source, each.languages) for each in Xliff(path).segments] == [("1", "a b", ("en", "de"))]


def test_predict_fills_xliff_and_refuses_other_markup(tmp_path, say):
    for output in ("out.xlf", "out.jsonl"):
        say("predict", STORED / "translation", FAULTS / "strings.xlf", "--output", tmp_path / output)
    expected = pd.read_json(tmp_path / "out.jsonl", lines=True).prediction.tolist()
    assert [each.target for each in Xliff(tmp_path / "out.xlf").segments] == expected
    with pytest.raises(SystemExit, match="markup"):
        say("predict", STORED / "translation", FAULTS / "memory.tmx", "--output", tmp_path / "no.csv")


def sentences(name, **columns):
    rows = read_sentences(tag_tokens.Options(train_file=str(FAULTS / name)), **columns)[0]["train"]
    return list(zip(rows["tokens"], rows["tags"], strict=True))


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("tags_type_first.conll", {}),
        ("tags_zero_for_o.conll", {}),
        ("tags_word_per_row.csv", {}),
        ("tags_word_per_row.csv", {"tokens_column": "word", "tags_column": "tag"}),
        ("tags_numbered_nested.tsv", {"tags_column": "3"}),
        ("tags_character_spans.jsonl", {}),
    ],
)
def test_each_form_of_tags_equals_the_clean_file(name, columns):
    assert sentences(name, **columns) == sentences("tags_clean.conll")


def test_conllu_and_a_column_in_doubt():
    assert sentences("tags_universal.conllu")[0] == (["Vamos", "a", "el", "mar"], ["VERB", "ADP", "DET", "NOUN"])
    with pytest.raises(InputError, match="--tags_column 3"):
        sentences("tags_numbered_nested.tsv")


def texts(name, *columns, **options):
    return read_labelled_texts(classify_text.Options(train_file=str(FAULTS / name), **options), *columns)


def test_labels_with_spaces_are_asked_about_and_equal_fasttexts():
    with pytest.raises(InputError, match="--label_separator ' '"):
        texts("labels_separated_by_spaces.csv")
    spaced, fasttext = texts("labels_separated_by_spaces.csv", label_separator=" "), texts("labels_fasttext.txt")
    assert spaced.class_names == fasttext.class_names == ["billing", "delivery", "login"]
    assert spaced.tables["train"].to_dict() == fasttext.tables["train"].to_dict()


def test_a_hidden_label_is_no_class_unless_the_scale_has_it(tmp_path):
    data = texts("hidden_labels_train.csv", test_file=str(FAULTS / "hidden_labels_test.csv"))
    assert (data.class_names, list(data.tables)) == (["0", "1"], ["train"])
    (tmp_path / "moods.csv").write_text("text,label\na,-1\nb,0\nc,1\n")
    assert sorted(texts(tmp_path / "moods.csv").class_names) == ["-1", "0", "1"]


@pytest.mark.parametrize("columns", [None, ["premise"]])
def test_both_texts_of_a_pair_are_read(columns):
    row = texts("pairs.csv", columns).tables["train"][0]
    assert (row["text"], row["pair"]) == ("The box holds nails.", "The box holds wax.")


def chats(path):
    return [
        Chat.from_text(text)
        for text in read_corpus(language_model.Options(train_file=str(path))).tables["train"]["chat"]
    ]


def test_tool_calls_in_each_form_have_their_arguments_as_an_object(tmp_path):
    rows = [json.loads(line) for line in (FAULTS / "chat_tool_arguments_as_text.jsonl").read_text().splitlines()]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert chats(tmp_path / "a.parquet") == chats(FAULTS / "chat_tool_arguments_as_text.jsonl")
    for name in ("chat_tool_arguments_as_text.jsonl", "chat_function_call_turns.jsonl"):
        messages = chats(FAULTS / name)[0].messages
        assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
        assert messages[1]["tool_calls"][0]["function"] == {"name": "get_stock", "arguments": {"item": "nails"}}


def test_bad_answers_are_left_out_and_lists_of_turns_are_joined():
    rated = pd.read_json(FAULTS / "chat_rated_answers.jsonl", lines=True)
    assert [chat.messages for chat in chats(FAULTS / "chat_rated_answers.jsonl")] == rated.messages[
        rated.label
    ].tolist()
    split = pd.read_json(FAULTS / "chat_prompt_and_completion_turns.jsonl", lines=True)
    joined = [chat.messages for chat in chats(FAULTS / "chat_prompt_and_completion_turns.jsonl")]
    assert joined == (split.prompt + split.completion).tolist()


def test_choices_inside_the_question():
    row = read_questions(multiple_choice.Options(test_file=str(FAULTS / "choices_nested.jsonl")))["test"][1]
    assert (row["question"], row["choices"], row["label"]) == ("What is 1 + 1?", ["1", "2", "3"], 1)


def test_common_voice_and_ljspeech_folders(tmp_path):
    for folder in ("voice/clips", "lj/wavs"):
        (tmp_path / folder).mkdir(parents=True)
        soundfile.write(tmp_path / folder / "one.wav", np.zeros(800), 8000)
    for split in ("train", "dev", "test"):
        (tmp_path / "voice" / f"{split}.tsv").write_text(f'client_id\tpath\tsentence\nc\tone.wav\t"Hi," {split}\n')
    (tmp_path / "lj" / "metadata.csv").write_text('one|"In 1469," he said|"In fourteen sixty-nine," he said\n')
    voice = read_speech(transcribe.Options(train_file=str(tmp_path / "voice")))
    assert [rows[0]["target"] for rows in voice.values()] == ['"Hi," train', '"Hi," dev', '"Hi," test']
    row = read_speech(transcribe.Options(train_file=str(tmp_path / "lj")))["train"][0]
    assert row["target"] == '"In 1469," he said'
    assert all(Path(each["audio"]["path"]).is_file() for each in (row, voice["test"][0]))


def test_the_truth_beside_a_pipelines_label(tmp_path, run):
    assert run("report", FAULTS / "report_truth_beside_label.csv")["metrics"]["accuracy"]["value"] == 0.8
    table = pd.read_csv(FAULTS / "report_truth_beside_label.csv").rename(columns={"actual": "checked"})
    table.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(SystemExit, match=r"'checked'.*--label_column"):
        run("report", tmp_path / "a.csv")


def test_audit_finds_the_recipes_label_and_a_shared_customer(tmp_path, run):
    for name, start in (("train", 0), ("test", 20)):
        rows = range(start, start + 20)
        table = {"text": [f"t{row}" for row in rows], "fine_label": [row % 2 for row in rows]}
        pd.DataFrame(table | {"customer_id": [row // 3 for row in rows]}).to_csv(tmp_path / f"{name}.csv", index=False)
    report = run("audit", tmp_path, "--no_suspects")
    assert report["label_column"] == "fine_label"
    assert [(each["column"], each["rows"]) for each in report["shared_groups"]] == [("customer_id", 1)]
