"""Teach a model the letters that its targets have and its tokenizer lacks, and check that targets survive it."""

import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import MarianTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data.text import check_known
from hf_calib.modeling import sharding

logger = logging.getLogger(__name__)

_CHECKED_ROWS, _SHOWN_LETTERS, _MOST_CHANGED = 1000, 30, 0.02


def learn_letters(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, targets: Sequence[str]) -> list[int]:
    """Returns the tokens that were added. A whole script cannot be learned so, and is refused."""
    sample = list(targets[:: max(1, len(targets) // _CHECKED_ROWS)])
    check_known(map(np.array, _encoded(tokenizer, sample)), tokenizer, "train targets", are_learned=True)
    letters, added = _unknown_letters(tokenizer, targets), []
    if letters and _add_to_vocabulary(tokenizer, letters):
        added = tokenizer.convert_tokens_to_ids(letters)
        _embed(model, tokenizer, dict(zip(added, letters, strict=True)))
        shown = " ".join(letter for letter in letters[:_SHOWN_LETTERS] if letter.isprintable())
        logger.info(f"The tokenizer lacked {len(letters):,} characters of the targets, and gets them: {shown}")
    _check_round_trip(tokenizer, sample)
    return added


def _encoded(tokenizer: PreTrainedTokenizerBase, targets: list[str]) -> list[list[int]]:
    return tokenizer(text_target=targets, add_special_tokens=False, verbose=False).input_ids


def _unknown_letters(tokenizer: PreTrainedTokenizerBase, targets: Sequence[str]) -> list[str]:
    """Commonest first, and as the tokenizer's normaliser leaves them."""
    seen = [letter for letter, _ in Counter(chain.from_iterable(targets)).most_common()]
    if normalizer := getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None):
        seen = [*dict.fromkeys(normalizer.normalize_str(" ".join(seen)))]
    seen = [letter for letter in seen if not letter.isspace()]
    pairs = zip(seen, _encoded(tokenizer, seen), strict=True)
    vocabulary = tokenizer.get_vocab()
    return [letter for letter, tokens in pairs if tokenizer.unk_token_id in tokens and letter not in vocabulary]


def _add_to_vocabulary(tokenizer: PreTrainedTokenizerBase, letters: list[str]) -> bool:
    """As pieces of words. An added token would be decoded with a space after it. False if this kind takes none."""
    if isinstance(tokenizer, MarianTokenizer) and not tokenizer.separate_vocabs:
        new = dict(enumerate(letters, len(tokenizer)))
        tokenizer.decoder |= new
        tokenizer.encoder |= {letter: token for token, letter in new.items()}
        tokenizer._update_total_vocab_size()
        return True
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    kind, vocabulary = content["model"]["type"], content["model"]["vocab"]
    # Added tokens are numbered on from the pieces, and must keep their numbers.
    pieces = [*tokenizer.convert_ids_to_tokens(list(range(len(vocabulary), len(tokenizer)))), *letters]
    if kind == "Unigram":
        lowest = min(score for _, score in vocabulary)
        vocabulary += [[piece, lowest] for piece in pieces]
    elif kind == "BPE":
        vocabulary |= {piece: number for number, piece in enumerate(pieces, len(vocabulary))}
    else:
        return False
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(content)).model
    return True


def _embed(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, letters: dict[int, str]) -> None:
    """A letter starts from its lower case or from itself without accents, and anything else from the unknown token."""
    if max(letters) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(max(letters) + 1, mean_resizing=False)
        # Marian leaves the first of these as it was, and T5Gemma the others.
        model.get_output_embeddings().out_features = max(letters) + 1
        for side in model.config.sub_configs:
            getattr(model.config, side).vocab_size = max(letters) + 1
    known = {piece: token for piece, token in tokenizer.get_vocab().items() if token not in letters}
    starts = [
        known.get(letter.lower(), known.get(unicodedata.normalize("NFD", letter)[0], tokenizer.unk_token_id))
        for letter in letters.values()
    ]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        with torch.no_grad(), sharding.gathered_parameters(layer):
            layer.weight[[*letters]] = layer.weight[starts]


def _check_round_trip(tokenizer: PreTrainedTokenizerBase, targets: list[str]) -> None:
    """Decoding may tidy away spaces that a language writes, as French does before a question mark."""

    def changed(tidies: bool) -> list[tuple[str, str]]:
        texts = tokenizer.batch_decode(_encoded(tokenizer, targets), clean_up_tokenization_spaces=tidies)
        return [(target, text) for target, text in zip(targets, texts, strict=True) if target.split() != text.split()]

    faults = changed(tokenizer.clean_up_tokenization_spaces)
    if len(untidied := changed(False)) < len(faults):
        tokenizer.clean_up_tokenization_spaces, faults = False, untidied
        tokenizer.init_kwargs["clean_up_tokenization_spaces"] = False
    if len(faults) > _MOST_CHANGED * len(targets):
        logger.warning(
            f"The tokenizer changes {len(faults) / len(targets):.0%} of the targets, so the model cannot write them as "
            f"they are: {faults[0][0][:80]!r} comes back as {faults[0][1][:80]!r}."
        )
