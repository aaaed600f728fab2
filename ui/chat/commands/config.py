"""/config, which changes the saved settings."""

from dataclasses import dataclass
from pathlib import Path

from triode.actors.server.client import Client
from triode.pipeline.config.layers import parse_override
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import (
    ConfigValueWrite,
    ListedSetting,
    SettingsList,
    SetupRead,
)
from triode.ui import humanize
from triode.ui.chat.frontend import View, search_labels
from triode.ui.chat.notes import FAINT, Choice, notice, warning
from triode.ui.chat.state import AnyChat

_DEFAULT = "default"


@dataclass(frozen=True)
class ConfigCommands:
    client: Client
    chat: AnyChat
    view: View
    user_home: Path

    async def config(self, argument: str) -> None:
        """With a key it skips the list, and with a value too it asks nothing."""
        key, _, value = argument.replace("=", " ", 1).partition(" ")
        listed = (await self.client.call(SettingsList(self.chat.cwd))).data
        setting = next((each for each in listed if each.key == key), None)
        if setting is None:
            choices = [Choice(each.key, each, each.value) for each in listed if key in each.key]
            if value or not choices:
                raise TriodeError(
                    f"/config has no setting {key}. It changes switches, choices and numbers; "
                    "the rest is in config.toml."
                )
            setting = await self.view.dialogs.pick("Settings", search_labels(choices))
        if setting and (chosen := value.strip() or await self._ask(setting)):
            await self._save(setting, chosen)

    async def _ask(self, setting: ListedSetting) -> str | None:
        origin = f"set by {self._short(setting.origin)}" if setting.origin else "the default"
        now = [(FAINT, f"Now {setting.value}, {origin}.")]
        if not setting.choices:
            title = f"{setting.key}: a number, or “{_DEFAULT}”"
            return await self.view.dialogs.enter(title, now)
        values = [*setting.choices, _DEFAULT]
        selected = values.index(setting.value if setting.value in values else _DEFAULT)
        choices = [Choice(value, value) for value in values]
        return await self.view.dialogs.choose(setting.key, choices, now, selected=selected)

    async def _save(self, setting: ListedSetting, value: str) -> None:
        keeps = value != _DEFAULT
        typed = parse_override(f"{setting.key}={value}")[1] if keeps else None
        request = ConfigValueWrite(key_path=setting.key, value=typed, cwd=self.chat.cwd)
        saved = await self.client.call(request)
        self.view.configure(await self.client.call(SetupRead()))
        self.chat.settings = await self.client.call(ThreadSettingsUpdate(self.chat.thread_id))
        what = f"{setting.key} = {value} in" if keeps else f"{setting.key} from"
        done = f"{'Saved' if keeps else 'Removed'} {what} {self._short(saved.file_path)}."
        self.view.show(notice(done))
        if stronger := saved.overridden_metadata:
            self.view.show(
                warning(
                    f"In this folder, its value still comes from {self._short(stronger.source)}."
                )
            )

    def _short(self, source: str) -> str:
        return humanize.short_path(source, self.user_home, "~")
