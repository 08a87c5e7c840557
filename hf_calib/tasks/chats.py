"""Conversations, from rows of `messages`, of ShareGPT or of Alpaca, and their tokens under a chat template.

Few templates mark the assistant's turns. For the others, a turn starts where the prompt for it ends, as in generating,
and ends where the conversation up to that turn does.
"""

import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data.models import device_of, is_partitioned
from hf_calib.data.text import check_known_targets, mapped
from hf_calib.errors import InputError
from hf_calib.io.delimited import plain_name
from hf_calib.io.labels import class_key
from hf_calib.io.opening import read_text, require_file
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.io.tables import nested_cell
from hf_calib.modeling.loading import loading
from hf_calib.modeling.trials import observing
from hf_calib.types import Cell, Cells, Json

logger = logging.getLogger(__name__)

MESSAGE_NAMES = ("messages", "conversations", "conversation")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "function_call": "assistant",
    "tool_call": "assistant",
}
_VERDICT_NAMES = ("label", "is_good", "good", "correct", "is_correct", "rating", "feedback", "thumbs_up", "desirable")
_GOOD, _BAD = ("true", "1", "good", "yes", "up", "correct"), ("false", "0", "-1", "bad", "no", "down", "incorrect")
_COMPLETION = f"{OTHER_COLUMN}completion"  # Beside turns it holds their last answer, as in a sample that was labelled.
_READ_BESIDE = ("system", "input", "context", "history", "tools")

_EXPECTED = 0.05  # A model that was tuned for chat gives its end token far more.


class Chat(NamedTuple):
    """As a chat template takes it."""

    messages: list[Json]
    tools: list[Cell] | None = None

    def before_last_answer(self) -> "Chat":
        return self._replace(messages=self.messages[:-1]) if self.messages[-1]["role"] == "assistant" else self

    def up_to_last_answer(self) -> "Chat":
        last = max(place for place, message in enumerate(self.messages) if message["role"] == "assistant")
        return self._replace(messages=self.messages[: last + 1])

    @classmethod
    def from_text(cls, text: str) -> "Chat":
        return cls(*json.loads(text))

    def __str__(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


def chat_of(cell: Cell, others: Cells, answer: str | None = None) -> Chat:
    """`cell` holds the turns, or an instruction as text. `others` has the row's other cells."""
    beside = {plain_name(name): value for name, value in others.items() if value and str(value).strip()}
    turns = nested_cell(cell) if answer is None else None
    if isinstance(turns, list) and (not isinstance(cell, str) or all(isinstance(turn, dict) for turn in turns)):
        messages = [_message(turn) for turn in turns]
    elif isinstance(cell, str):
        messages = [*_history(beside.get("history"))]
        given = [str(beside[name]) for name in ("input", "context") if name in beside]
        messages.append({"role": "user", "content": "\n\n".join([cell, *given])})
        messages += [] if answer is None else [{"role": "assistant", "content": answer}]
    else:
        raise InputError("it is neither text nor a list of turns")
    if not messages:
        raise InputError("it has no turns")
    if "system" in beside and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": str(beside["system"])})
    return Chat(messages, nested_cell(beside.get("tools")) or None)


def _history(cell: Cell) -> list[Json]:
    pairs = nested_cell(cell) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("its history is no list of pairs of a question and an answer")
    return [
        {"role": role, "content": str(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Cell) -> Json:
    if not isinstance(turn, dict):
        raise InputError(f"the turn {str(turn)[:40]!r} is no object with a role and a content")
    turn = {name.casefold(): value for name, value in turn.items() if value is not None}
    speaker = str(turn.pop("role", None) or turn.pop("from", "")).strip().casefold()
    content = turn.pop("content", turn.pop("value", "" if turn.keys() & {"tool_calls", "function_call"} else None))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker in ("function_call", "tool_call"):
        calls, content = content, ""
    if calls:
        listed = nested_cell(calls)
        turn["tool_calls"] = [_tool_call(call) for call in (listed if isinstance(listed, list) else [listed])]
    if speaker not in _ROLES:
        raise InputError(f"a turn has the role {speaker!r}, and not system, user, assistant or tool")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str | int | float):
        raise InputError(f"a turn of the {_ROLES[speaker]} has no text as its content")
    return turn | {"role": _ROLES[speaker], "content": str(content)}


def _tool_call(call: Cell) -> Json:
    """As Transformers' templates take it. Arguments that are JSON text, as in OpenAI's form, would be encoded twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError("a tool call is no object with a name and arguments")
    arguments = nested_cell(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of its call of {function['name']} are no JSON object")
    return (call if "function" in call else {"type": "function"}) | {"function": function | {"arguments": arguments}}


def without_bad_answers(rows: Dataset, where: str) -> Dataset:
    """Data for preference training marks each answer as good or bad, and only the good ones are to be imitated."""
    for column in rows.column_names:
        if column.startswith(OTHER_COLUMN) and plain_name(column.removeprefix(OTHER_COLUMN)) in _VERDICT_NAMES:
            verdicts = [class_key(cell) for cell in rows[column][:]]
            if {*verdicts} <= {*_GOOD, *_BAD, ""} and (bad := sum(verdict in _BAD for verdict in verdicts)):
                name = column.removeprefix(OTHER_COLUMN)
                logger.info(f"{where}: {bad:,} rows are left out, since the column {name!r} marks their answer as bad.")
                rows = rows.select([row for row, verdict in enumerate(verdicts) if verdict not in _BAD])
    return rows


def with_turns_joined(rows: Dataset) -> Dataset:
    """A prompt and a completion that are each a list of turns make one conversation."""

    def turns(cell: str) -> list[Cell] | None:
        listed = nested_cell(cell)
        is_turns = (
            isinstance(listed, list)
            and listed
            and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in listed)
        )
        return listed if is_turns else None

    def conversation(row: dict[str, str]) -> dict[str, str]:
        asked = turns(row["prompt"]) or [{"role": "user", "content": row["prompt"]}]
        answer = turns(row["completion"]) or [{"role": "assistant", "content": row["completion"]}]
        return {"messages": json.dumps([*asked, *answer])}

    if "prompt" not in rows.column_names or not any(turns(rows[0][side]) for side in ("prompt", "completion")):
        return rows
    return rows.map(conversation, remove_columns=["prompt", "completion"])


def is_chat(rows: Dataset) -> bool:
    return bool({"messages", "instruction"} & {*rows.column_names})


def as_chats(rows: Dataset, where: str) -> Dataset:
    """With the column `chat`, for `Chat.from_text`, and `prompt`, which is what comes before the last answer."""
    others = [name for name in rows.column_names if name.startswith(OTHER_COLUMN)]
    read = [name for name in others if plain_name(name.removeprefix(OTHER_COLUMN)) in _READ_BESIDE]

    def converted(row: Cells, number: int) -> dict[str, str]:
        beside = {name.removeprefix(OTHER_COLUMN): row[name] for name in read}
        try:
            if "messages" in row and not isinstance(nested_cell(row["messages"]), list) and not row.get(_COMPLETION):
                raise InputError("it is no list of turns")
            chat = chat_of(row.get("messages") or row["instruction"], beside, row.get("output"))
            if "messages" in row and row.get(_COMPLETION):
                chat = Chat(
                    [*chat.before_last_answer().messages, {"role": "assistant", "content": row[_COMPLETION]}],
                    chat.tools,
                )
            if all(message["role"] != "assistant" for message in chat.messages):
                raise InputError("the assistant never speaks in it")
            if chat.messages[0]["role"] == "assistant":
                raise InputError("the assistant speaks first, with nothing to answer")
        except InputError as error:
            raise InputError(f"{where}, conversation {number + 1:,}: {error}. Mend it, or remove it.") from None
        return {"chat": json.dumps(chat), "prompt": str(chat.before_last_answer())}

    if "messages" in rows.column_names and _COMPLETION in others and any(rows[_COMPLETION][:]):
        rows = rows.filter(lambda row: bool((row[_COMPLETION] or "").strip()) or bool(closing_answer(row["messages"])))
    dropped = [name for name in rows.column_names if name in read or name not in others]
    return rows.map(converted, with_indices=True, remove_columns=dropped)


def _shared(first: list[int], second: list[int]) -> int:
    """How many tokens they start with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _parts_of(message: Json, with_reasoning: bool) -> Iterator[tuple[str, str]]:
    """What an assistant's turn says, each with a word for its kind."""
    thought, _, words = message["content"].rpartition("</think>")
    yield "text", words.strip()
    for reasoning in (
        thought.replace("<think>", ""),
        *map(message.get, ("reasoning_content", "reasoning", "thinking")),
    ):
        if reasoning and with_reasoning:
            yield "reasoning", str(reasoning).strip()
    for call in message.get("tool_calls", ()):
        yield "tool call", call["function"]["name"]
        yield from (
            ("tool argument", value) for value in call["function"]["arguments"].values() if isinstance(value, str)
        )


class ChatTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The data holds conversations, and the model has no chat template to write them with. Choose a model "
                "that was tuned for chat, often named Instruct, or give --chat_template."
            )
        self.tokenizer = tokenizer
        self._has_markers = bool(re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.get_chat_template()))

    def _applied(self, chat: Chat, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, return_dict=True, tokenizer_kwargs={"verbose": False}, **options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses it ({error})") from None

    def tokens(self, chat: Chat, asks_for_answer: bool = False) -> list[int]:
        return list(self._applied(chat, add_generation_prompt=asks_for_answer)["input_ids"])

    @cached_property
    def closings(self) -> list[list[int]]:
        """What follows the assistant's words: in the middle of a conversation, and at its end."""

        def after_answer(*later: dict[str, str]) -> list[int]:
            first, second = (
                self.tokens(Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": word}, *later]))
                for word in "bc"
            )
            return first[len(first) - _shared(first[::-1], second[::-1]) :]

        middle, last = after_answer({"role": "user", "content": "d"}), after_answer()
        return [middle[: _shared(middle, last) or 1], last]

    @cached_property
    def end_token(self) -> int | None:
        """The token with which the model ends its turn. For GLM, that is the one that opens the user's."""
        closing = self.closings[1] or self.closings[0]
        return next((token for token in closing if token in self.tokenizer.added_tokens_decoder), None)

    def with_mask(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        """The tokens, and which of them the assistant writes, the end of each turn included."""
        skips_turns = any(message.get("weight") == 0 for message in chat.messages)
        tokens, mask = self._marked(chat) if self._has_markers and not skips_turns else self._found(chat)
        if mask[-1] and not self.closings[1] and self.end_token not in (None, tokens[-1]):
            tokens, mask = [*tokens, self.end_token], np.append(mask, False)
        # Some templates leave the end of a turn outside it, and the model would never learn to stop.
        for end in np.flatnonzero(mask[:-1] & ~mask[1:]) + 1:
            mask[end] = tokens[end] == self.end_token != tokens[end - 1]
        return tokens, mask

    def check_learned(self, chat: Chat, learned: list[int]) -> None:
        """A template drops what it does not know, and the model would learn to end its turn with nothing said."""

        def squeezed(tokens: list[int]) -> str:
            return "".join(self.tokenizer.decode(tokens).split())

        def occurs(part: str) -> bool:
            forms = (part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1])
            return any(
                squeezed(self.tokenizer(form, add_special_tokens=False, verbose=False).input_ids) in text
                for form in forms
            )

        text = squeezed(learned)
        last_question = max((turn for turn, each in enumerate(chat.messages) if each["role"] == "user"), default=0)
        for turn, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                # Templates hide earlier turns' reasoning on purpose, as they do when the model is used.
                for what, part in _parts_of(message, with_reasoning=turn > last_question):
                    if not occurs(part):
                        raise InputError(
                            f"the chat template drops the assistant's {what} {part[:40]!r}, so it is not learned. "
                            "Give a --chat_template that shows it, or take it out of the data"
                        )

    def _marked(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        encoded = self._applied(chat, return_assistant_tokens_mask=True)
        return list(encoded["input_ids"]), np.array(encoded["assistant_masks"], bool)

    def _found(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        tokens = self.tokens(chat)
        mask = np.zeros(len(tokens), bool)
        for turn, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                start = self._start(chat, turn, tokens)
                mask[start : start + self._own_length(tokens[start : self._end(chat, turn, tokens, start)])] = True
        return tokens, mask

    def _own_length(self, turn: list[int]) -> int:
        """Without the opening of the next turn, which some templates add whether asked to or not."""
        if self.end_token not in turn:
            return len(turn)
        end = len(turn) - turn[::-1].index(self.end_token)
        rest = self.tokenizer.decode(turn[end:]).replace(self.tokenizer.eos_token or "", "")
        return end if rest.strip() else len(turn)

    def _start(self, chat: Chat, turn: int, tokens: list[int]) -> int:
        earlier = chat._replace(messages=chat.messages[:turn])
        prompt = self.tokens(earlier, asks_for_answer=True)
        start = _shared(prompt, tokens)
        # A prompt's last tokens may merge with the answer's first, or open a thought that the data does not have.
        if start == len(prompt) or _shared(prompt, self.tokens(earlier)) < start:
            return start
        # The template writes earlier turns otherwise once more follow. So see where other words would first show.
        changed = [
            [*chat.messages[:turn], chat.messages[turn] | {"content": word}, *chat.messages[turn + 1 :]]
            for word in "bc"
        ]
        return min(_shared(self.tokens(chat._replace(messages=messages)), tokens) for messages in changed)

    def _end(self, chat: Chat, turn: int, tokens: list[int], start: int) -> int:
        so_far = self.tokens(chat._replace(messages=chat.messages[: turn + 1]))
        if tokens[: len(so_far)] == so_far and len(so_far) > start:
            return len(so_far)
        closing = self.closings[0]
        ends = (
            place for place in range(start, len(tokens)) if closing and tokens[place : place + len(closing)] == closing
        )
        end = next(ends, None)
        if end is None or (chat.messages[turn].get("tool_calls") and not self._ends_as_usual(so_far)):
            raise InputError(
                "the end of the assistant's turn cannot be found. Give a --chat_template with {% generation %} markers"
            )
        return end + len(closing)

    def _ends_as_usual(self, tokens: list[int]) -> bool:
        return tokens[-len(self.closings[1]) :] == self.closings[1]


def tokenise_chats(rows: Dataset, name: str, chats: ChatTokenizer, block_size: int) -> Dataset:
    """A long conversation loses its end. One whose answer is cut away is not trained on, and has nothing to measure."""

    def encode(batch: dict[str, list[str]]) -> dict[str, list[Cell]]:
        columns: dict[str, list[Cell]] = {"input_ids": [], "assistant_masks": [], "cut": [], "needs": []}
        for text in batch["chat"]:
            chat = Chat.from_text(text)
            try:
                tokens, mask = chats.with_mask(chat)
                chats.check_learned(chat, np.array(tokens)[mask].tolist())
            except InputError as error:
                raise InputError(f"{name}, the conversation that starts {str(chat)[:60]!r}: {error}.") from None
            cells = (tokens[:block_size], mask[:block_size].astype(int), len(tokens) > block_size)
            for column, cell in zip(
                columns.values(), (*cells, len(tokens) * (not mask[:block_size].any())), strict=True
            ):
                column.append(cell)
        return columns

    encoded = mapped(rows, encode, name, "conversations", f"limit: {block_size} tokens")
    needs = np.array(encoded["needs"][:])
    if needs.any():
        fault = (
            f"{name}: in {np.count_nonzero(needs):,} of the {len(needs):,} conversations the answer is cut away, the "
            f"first of them number {np.flatnonzero(needs)[0] + 1:,}. To keep them, give --block_size {needs.max()}."
        )
        if np.count_nonzero(needs) > len(needs) / 2:
            raise InputError(fault)
        logger.warning(f"{fault} They are left out.")
    check_known_targets(encoded, "assistant_masks", chats.tokenizer, f"{name} answers")
    return (encoded.select(np.flatnonzero(needs == 0)) if name == "train" else encoded).remove_columns("needs")


def set_up_for_chat(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, template: str | None) -> ChatTokenizer:
    """`template` is a Jinja file, or another model to take it from. The model will stop at the end of its turn."""
    if template is not None and (Path(template).is_file() or template.endswith((".jinja", ".j2"))):
        require_file(Path(template))
        tokenizer.chat_template = read_text(Path(template), "utf-8")
    elif template is not None:
        with loading(template, "--chat_template"):
            tokenizer.chat_template = AutoTokenizer.from_pretrained(template).chat_template
    chats, ends = ChatTokenizer(tokenizer), model.generation_config.eos_token_id
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if chats.end_token is None:
        logger.warning("This chat template ends a turn with no token of the model's own, so it may not learn to stop.")
    elif chats.end_token not in ends:
        model.generation_config.eos_token_id = [*ends, chats.end_token]
    return chats


def untrained_end_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The token that ends a turn, if the model does not expect it after an answer. An adapter alone cannot teach it."""
    chats = ChatTokenizer(tokenizer)
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris."},
    ]
    tokens, mask = chats.with_mask(Chat(turns))
    places = [place for place in np.flatnonzero(mask) if tokens[place] == chats.end_token]
    if not places or is_partitioned(model):
        return []
    with observing(model):
        logits = model(torch.tensor([tokens[: places[-1]]], device=device_of(model))).logits[0, -1]
    return [] if logits.float().softmax(-1)[chats.end_token] > _EXPECTED else [tokens[places[-1]]]


def closing_answer(cell: Cell) -> str | None:
    """What the assistant says in a conversation's last turn, if that is the assistant's."""
    try:
        last = chat_of(cell, {}).messages[-1] if nested_cell(cell) else {}
    except InputError:  # It gets no answer either.
        return None
    return last["content"] if last.get("role") == "assistant" else None
