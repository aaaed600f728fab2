"""Notices a local server that drops part of a long prompt without saying so."""

from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of
from triode.pipeline.sampling import ModelRequest

# Ordinary text and code take about four characters a token, and no tokenizer averages twice that.
_MOST_CHARACTERS_A_TOKEN = 8

_ADVICE = {
    "ollama": "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH, such as 32768.",
    "lmstudio": "Load the model in LM Studio with a larger context length.",
}


class TruncationWatch:
    """Compares the tokens that a server says it read with the least that it was sent."""

    def __init__(self, provider_id: str) -> None:
        self._advice = _ADVICE.get(provider_id)
        self._last: tuple[ModelRequest, int] | None = None

    def warning(self, request: ModelRequest, tokens_read: int) -> str | None:
        """Given once, when the server has read less than it was sent."""
        if not self._advice or not tokens_read:
            return None
        cut = tokens_read < _fewest_tokens(request) or self._failed_to_grow(request, tokens_read)
        self._last = request, tokens_read
        if not cut:
            return None
        advice, self._advice = self._advice, None
        return (
            f"The server cut the prompt to {tokens_read:,} tokens, so the model did not see "
            f"all of the conversation. {advice}"
        )

    def _failed_to_grow(self, request: ModelRequest, tokens_read: int) -> bool:
        if self._last is None:
            return False
        last, last_read = self._last
        # Between turns a prompt may rightly shrink, as templates drop old reasoning.
        same_turn = (request.turn_id, request.tools) == (last.turn_id, last.tools)
        added = request.items[len(last.items) :]
        grew = request.items == last.items + added and ToolResult in map(type, added)
        return same_turn and grew and tokens_read < last_read


def _fewest_tokens(request: ModelRequest) -> int:
    words = (word for item in request.items for word in _text(item).split())
    # A long run of one character can be a single token.
    characters = len(request.instructions) + sum(min(len(word), 12) for word in words)
    return characters // _MOST_CHARACTERS_A_TOKEN


def _text(item: Item) -> str:
    if isinstance(item, Message | ToolResult):
        return text_of(item.content)
    return item.arguments if isinstance(item, ToolCall) else ""
