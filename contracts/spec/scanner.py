"""The tokens of a spec, and a cursor over them."""

from __future__ import annotations

import re

from tensor_contracts.spec.errors import SpecError, error_at

MAX_LENGTH = 2000

_TOKEN = re.compile(
    r"""[^\W\d]\w* | \.\.\. | (?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?
    | // | \*\* | [<>=!]= | '[^'\\\n]*' | "[^"\\\n]*" | \S""",
    re.VERBOSE,
)
_AS_TYPED = {"…": "...", "−": "-", "∞": "inf", "≤": "<=", "≥": ">="}


class Scanner:
    """A cursor over the tokens of a spec. `token` is the current one, and empty at the end."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise SpecError(
                f"A spec has at most {MAX_LENGTH:,} characters, and this one has {len(text):,}."
            )
        self.text = text
        self._spelled: list[str] = _TOKEN.findall(text)
        plain = self._spelled if text.isascii() else [_AS_TYPED.get(t, t) for t in self._spelled]
        self._tokens = [*plain, "", ""]
        self._starts: list[int] = []
        self.index = 0
        self.token = self._tokens[0]

    def move_to(self, index: int) -> None:
        self.index, self.token = index, self._tokens[index]

    def take(self) -> str:
        token = self.token
        if token:
            self.index += 1
            self.token = self._tokens[self.index]
        return token

    def accept(self, token: str) -> bool:
        """Step over the current token if it is `token`, in any letter case."""
        return self.token.lower() == token and bool(self.take())

    def expect(self, token: str, where: str) -> None:
        if not self.accept(token):
            raise self.error(f"Expected {token} {where}.")

    def following(self) -> str:
        return self._tokens[self.index + 1]

    def has_word(self, word: str) -> bool:
        """Whether any token of the text is `word`, in any letter case."""
        return any(token.lower() == word for token in self._tokens)

    def start_of(self, index: int) -> int:
        """Where a token starts in the text. Few specs ask, so positions are found on demand."""
        if not self._starts:
            self._starts = [found.start() for found in _TOKEN.finditer(self.text)]
        return self._starts[index] if index < len(self._starts) else len(self.text)

    def space_before(self, ahead: int = 0) -> bool:
        start = self.start_of(self.index + ahead)
        return self.text[start - 1 : start].isspace()

    def text_from(self, index: int) -> str:
        """The text from that token up to the current one."""
        if index == 0 and not self.token:
            return self.text.strip()
        return self.text[self.start_of(index) : self.start_of(self.index)].strip()

    def error(self, problem: str, index: int | None = None) -> SpecError:
        return error_at(self.text, self.start_of(self.index if index is None else index), problem)
