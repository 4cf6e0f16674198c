"""Text to ids and back."""

from collections.abc import Callable, Sequence

import tokenizers

from diptych.errors import CheckpointError
from diptych.loader.checkpoint import Checkpoint

# `clean_up_tokenization_spaces`: each of these loses its spaces, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNSETTLED = " 'nvr"  # a space, and then only these, could still become one of them


class Tokenizer:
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
        name = f"{folder}tokenizer.json"
        text = checkpoint.text(name)
        try:
            inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{checkpoint.folder / name} is damaged ({error}); download it again.") from None
        return cls(inner, bool(checkpoint.json(f"{folder}tokenizer_config.json").get("clean_up_tokenization_spaces")))

    @classmethod
    def of_bytes(cls, special: list[str]) -> "Tokenizer":
        """A stand-in for random weights: a token a byte, and then `special`."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(special)
        return cls(inner, clean_up=False)

    def __len__(self) -> int:
        return self._inner.get_vocab_size()

    def check_fits(self, vocab_size: int) -> None:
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
        """The id of a special token. They are found by name: the ids in config.json are stale."""
        if (number := self._inner.token_to_id(token)) is None:
            raise CheckpointError(f"tokenizer.json has no token {token}; use the one published with the weights.")
        return number

    def encode(self, text: str) -> list[int]:
        """Names of special tokens become those tokens."""
        return self._inner.encode(text, add_special_tokens=False).ids

    def encode_literally(self, text: str) -> list[int]:
        """For a user's text: names of special tokens stay text."""
        return self._literal.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens, and before `tidy`."""
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def tidy(self, text: str) -> str:
        if self._clean_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text


class IncrementalDetokenizer:
    """Text that grows token by token. It reports only what no later token can change."""

    def __init__(self, tokenizer: Tokenizer, report: Callable[[str], None], opening: str = "") -> None:
        self._tokenizer, self._report = tokenizer, report
        self._ids: list[int] = []
        self._decoded = 0  # how many of the ids `_raw` covers
        self._raw, self._reported = opening, ""

    def add(self, token: int) -> None:
        self._ids.append(token)
        piece = self._tokenizer.decode(self._ids[self._decoded :])
        if not piece.endswith("\ufffd"):  # else the bytes of a character may still be arriving
            self._raw, self._decoded = self._raw + piece, len(self._ids)
            space = self._raw.find(" ", len(self._raw.rstrip(_UNSETTLED)))
            self._settle(self._raw if space < 0 else self._raw[:space])

    def finish(self) -> str:
        self._settle(self._raw + self._tokenizer.decode(self._ids[self._decoded :]))
        return self._reported

    def _settle(self, raw: str) -> None:
        text = self._tokenizer.tidy(raw)
        if len(text) > len(self._reported):
            self._report(text[len(self._reported) :])
            self._reported = text
