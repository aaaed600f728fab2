"""The window that a local model needs, and servers that cut a longer prompt without saying so."""

from triode.pipeline.config.schema import Config, ModelOverrides
from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import ModelRequest

# In less, an agent's prompt and a few files leave no room for work.
LEAST_WINDOW = 16_384
DEFAULT_WINDOW = 32_768
# Ordinary text and code take about four characters a token, and no tokenizer averages twice that.
_MOST_CHARACTERS_A_TOKEN = 8

_SERVERS_THAT_CUT = ("ollama", "lmstudio")


class TruncationWatch:
    """Compares the tokens that a server says it read with the least that it was sent."""

    def __init__(self, provider_id: str, loaded_window: int | None) -> None:
        self._may_cut = provider_id in _SERVERS_THAT_CUT
        # The length at which the server cuts, if it does and that is known.
        self.limit = loaded_window if self._may_cut else None
        self._last: tuple[ModelRequest, int] | None = None

    def problem(self, request: ModelRequest, tokens_read: int) -> str | None:
        """What to tell the user, if the server has read less than it was sent."""
        if not self._may_cut or not tokens_read:
            return None
        # A prompt that is too long is cut to the window's size, or loses whole messages.
        cut = self.limit is not None and tokens_read >= self.limit - 1
        cut |= tokens_read < _fewest_tokens(request) or self._failed_to_grow(request, tokens_read)
        self._last = request, tokens_read
        if not cut:
            return None
        return (
            f"The server cut the prompt to {tokens_read:,} tokens, so the model answered without "
            "seeing all of it. Shorten the input or raise model_context_window."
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


def configured_window(config: Config, model: str) -> int | None:
    return config.model_context_window or config.models.get(model, ModelOverrides()).context_window


def window_warnings(target: Target, config: Config) -> list[str]:
    """For a local model whose window could not be made as large as it should be."""
    wanted = configured_window(config, target.model) or (0 if target.facts.small else LEAST_WINDOW)
    if not target.loaded_window or target.loaded_window >= wanted:
        return []
    return [
        f"The model's window is only {target.loaded_window:,} tokens. For {wanted:,}, start its "
        "server with a larger one (`-c` on llama-server), or use a model that allows more."
    ]


def _fewest_tokens(request: ModelRequest) -> int:
    words = (word for item in request.items for word in _text(item).split())
    # A long run of one character can be a single token.
    characters = len(request.instructions) + sum(min(len(word), 12) for word in words)
    return characters // _MOST_CHARACTERS_A_TOKEN


def _text(item: Item) -> str:
    if isinstance(item, Message | ToolResult):
        return text_of(item.content)
    return item.arguments if isinstance(item, ToolCall) else ""
