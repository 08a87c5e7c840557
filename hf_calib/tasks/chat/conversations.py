"""Conversations, from rows of `messages`, of ShareGPT or of Alpaca."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from datasets import Dataset

from hf_calib.errors import InputError
from hf_calib.io.delimited import plain_name
from hf_calib.io.json_rows import nested_cell
from hf_calib.io.labels import class_key
from hf_calib.io.run_predictions import OTHER_COLUMN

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
_READ_BESIDE = ("system", "input", "context", "history", "tools")


class Chat(NamedTuple):
    """As a chat template takes it."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None

    def before_last_answer(self) -> "Chat":
        return self._replace(messages=self.messages[:-1]) if self.messages[-1]["role"] == "assistant" else self

    def up_to_last_answer(self) -> "Chat":
        last = max(place for place, message in enumerate(self.messages) if message["role"] == "assistant")
        return self._replace(messages=self.messages[: last + 1])

    @classmethod
    def from_text(cls, text: str) -> "Chat":
        return cls(*json.loads(text))

    @property
    def words(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


def chat_of(cell: Any, others: Mapping[str, Any], answer: str | None = None) -> Chat:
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


def _history(cell: Any) -> list[dict[str, Any]]:
    pairs = nested_cell(cell) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("its history is no list of pairs of a question and an answer")
    return [
        {"role": role, "content": str(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any) -> dict[str, Any]:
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


def _tool_call(call: Any) -> dict[str, Any]:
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

    def turns(cell: str) -> list[Any] | None:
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

    def converted(row: dict[str, Any], number: int) -> dict[str, str]:
        beside = {name.removeprefix(OTHER_COLUMN): row[name] for name in read}
        try:
            if "messages" in row and not isinstance(nested_cell(row["messages"]), list):
                raise InputError("it is no list of turns")
            chat = chat_of(row.get("messages") or row["instruction"], beside, row.get("output"))
            if all(message["role"] != "assistant" for message in chat.messages):
                raise InputError("the assistant never speaks in it")
            if chat.messages[0]["role"] == "assistant":
                raise InputError("the assistant speaks first, with nothing to answer")
        except InputError as error:
            raise InputError(f"{where}, conversation {number + 1:,}: {error}. Mend it, or remove it.") from None
        return {"chat": json.dumps(chat), "prompt": chat.before_last_answer().words}

    dropped = [name for name in rows.column_names if name in read or name not in others]
    return rows.map(converted, with_indices=True, remove_columns=dropped)
