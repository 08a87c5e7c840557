"""A language model that answers in a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.columns import TEXT_NAMES
from hf_calib.io.json_rows import nested_cell
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Input, text_in
from hf_calib.tasks.language_model.task import LanguageModel


@dataclass
class ChatModel(LanguageModel):
    """Its input goes through the tokenizer's chat template.

    Example:
        task = ChatModel(input_columns=["messages"], max_length=2048)
    """

    name = "chat"
    usual_new_tokens = 256
    usage = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($location)
model = AutoModelForCausalLM.from_pretrained($location)
chat = [{"role": "user", "content": $example}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return cls is ChatModel and bool(settings.get("chat"))

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"chat": True}

    def truth_in(self, scorer: Scorer, cell: Any, others: Mapping[str, Any]) -> Any:
        from hf_calib.tasks.chat.conversations import chat_of

        try:
            last = chat_of(cell, {}).messages[-1] if nested_cell(cell) else {}
        except InputError:  # It gets no answer either, and `read` says why.
            return None
        return last["content"] if last.get("role") == "assistant" else None

    def usual_columns(self) -> list[str]:
        return [*(self.input_columns or ("messages",)), "prompt", "question", *TEXT_NAMES]

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        from hf_calib.tasks.chat.conversations import Chat, chat_of
        from hf_calib.tasks.chat.tokens import ChatTokenizer

        if not isinstance(cell, Chat):
            cell = chat_of(cell if isinstance(cell, list | dict) else text_in(cell), others)
        chat = cell.before_last_answer()
        if not chat.messages:
            raise InputError("it has nothing to answer")
        tokens = ChatTokenizer(scorer.processing_class).tokens(chat, asks_for_answer=True)
        limit = self.length_limit(scorer, self.max_new_tokens or 0)
        return Input({"input_ids": tokens[-limit:]}, chat, len(tokens) > limit)
