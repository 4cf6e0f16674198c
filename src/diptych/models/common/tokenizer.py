"""A checkpoint's tokenizer, and incremental detokenization for streaming."""

from collections.abc import Callable, Sequence

import tokenizers

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint
from diptych.loader.tokenizer_files import read_tokenizer

# transformers' `clean_up_tokenization_spaces` strips the spaces from each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_AMBIGUOUS_CHARACTERS = " 'nvr"  # a space followed by only these could still grow into one of `_SPACED`

# A byte-level vocabulary writes each printable byte as itself, and the others in order as the characters from 256 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_BY_CHARACTER |= {chr(256 + number): byte for number, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`. Indexing it with a special token's name gives that token's id."""

    def __init__(self, inner: tokenizers.Tokenizer, clean_up: bool) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner, self._clean_up = inner, clean_up
        self._literal = tokenizers.Tokenizer(inner.model)  # the same, without the added tokens
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(inner, stage) is not None:
                setattr(self._literal, stage, getattr(inner, stage))

    @classmethod
    def read(cls, checkpoint: Checkpoint, folder: str = "") -> "Tokenizer":
        """Load a checkpoint's `tokenizer.json`, or what replaces it. `folder` is empty, or ends with a slash."""
        if checkpoint.tokenizer is not None:
            inner, config = read_tokenizer(checkpoint.tokenizer)
            return cls(inner, bool(config.get("clean_up_tokenization_spaces")))
        name = f"{folder}tokenizer.json"
        text = checkpoint.text(name)
        try:
            inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{checkpoint.folder / name} is damaged ({error}); download it again.") from None
        return cls(inner, bool(checkpoint.json(f"{folder}tokenizer_config.json").get("clean_up_tokenization_spaces")))

    @classmethod
    def byte_level(cls, special: list[str]) -> "Tokenizer":
        """Return a stand-in for use with dummy weights. It has one token for each byte, and then `special`."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(
            tokenizers.models.BPE({byte: token_id for token_id, byte in enumerate(alphabet)}, [])
        )
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(special)
        return cls(inner, clean_up=False)

    def __len__(self) -> int:
        return self._inner.get_vocab_size()

    def check_fits(self, vocab_size: int) -> None:
        """Raise `CheckpointError` if there are more tokens than the model has embeddings."""
        if len(self) > vocab_size:
            raise CheckpointError(
                f"tokenizer.json has {len(self)} tokens, but the model only {vocab_size}; "
                "use the one published with the weights."
            )

    def to_json(self) -> str:
        return self._inner.to_str()

    def __contains__(self, token: str) -> bool:
        return self._inner.token_to_id(token) is not None

    def __getitem__(self, token: str) -> int:
        """Return a special token's id. Look ids up here, since those in a published config.json can be stale."""
        if (token_id := self._inner.token_to_id(token)) is None:
            raise CheckpointError(f"tokenizer.json has no token {token}; use the one published with the weights.")
        return token_id

    def encode(self, text: str) -> list[int]:
        """Encode trusted text, in which the names of special tokens become those tokens."""
        return self._inner.encode(text, add_special_tokens=False).ids

    def encode_literally(self, text: str) -> list[int]:
        """Encode a user's text, in which the names of special tokens stay ordinary text."""
        return self._literal.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids, keeping special tokens and without `clean_up_spaces`."""
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's text in UTF-8. In a byte-level vocabulary, that may be a part of a character."""
        text = self.decode([token_id])
        name = self._inner.id_to_token(token_id) or ""  # a padded vocabulary has ids without a token
        if "\ufffd" in text and all(character in _BYTE_BY_CHARACTER for character in name):
            return bytes(_BYTE_BY_CHARACTER[character] for character in name)
        return text.encode()

    def clean_up_spaces(self, text: str) -> str:
        """Apply transformers' `clean_up_tokenization_spaces`, if the checkpoint asks for it."""
        if self._clean_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text


class IncrementalDetokenizer:
    """Decodes tokens as they are generated, and calls `on_text` with text that no later token can change.

    The text ends before the first of the `stop` strings, and `stopped` is then true.
    """

    def __init__(
        self, tokenizer: Tokenizer, on_text: Callable[[str], None], initial_text: str = "", stop: Sequence[str] = ()
    ) -> None:
        self._tokenizer, self._on_text, self._stop = tokenizer, on_text, stop
        self.stopped = False
        self._ids: list[int] = []
        self._num_decoded = 0  # how many of the ids `_raw` covers
        self._raw, self._emitted = initial_text, ""

    def add(self, token: int) -> None:
        self._ids.append(token)
        piece = self._tokenizer.decode(self._ids[self._num_decoded :])
        if not piece.endswith("\ufffd"):  # otherwise the bytes of a character may still be arriving
            self._raw, self._num_decoded = self._raw + piece, len(self._ids)
            space = self._raw.find(" ", len(self._raw.rstrip(_AMBIGUOUS_CHARACTERS)))
            self._emit(self._raw if space < 0 else self._raw[:space])

    def finish(self) -> str:
        """Emit whatever was held back, and return the whole text."""
        self._emit(self._raw + self._tokenizer.decode(self._ids[self._num_decoded :]), is_final=True)
        return self._emitted

    def _emit(self, raw: str, is_final: bool = False) -> None:
        text, start = self._tokenizer.clean_up_spaces(raw), len(self._emitted)
        if found := [index for stop in self._stop if (index := text.find(stop, start)) >= 0]:
            text, self.stopped = text[: min(found)], True
        elif self._stop and not is_final:  # hold back what may turn out to be the start of a stop string
            open_ends = (at for at in range(start, len(text)) if any(s.startswith(text[at:]) for s in self._stop))
            text = text[: next(open_ends, len(text))]
        if len(text) > len(self._emitted):
            self._on_text(text[len(self._emitted) :])
            self._emitted = text
