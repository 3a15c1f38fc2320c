"""One section of a composed config. A key that has no effect is rejected, never ignored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from torchlogreg.cli.config.catalog import get_train_keys, make_unknown_key_error
from torchlogreg.cli.config.schema import convert_settings, convert_value
from torchlogreg.cli.messages import log, warn_about_input
from torchlogreg.data.options import RULES_VERSION
from torchlogreg.errors import InputError


@dataclass(frozen=True)
class CommandContext:
    """The properties of the command, beyond the config's values, that parsing depends on."""

    overridden_keys: frozenset[str] = frozenset()
    swept_groups: frozenset[str] = frozenset()
    is_sweep: bool = False
    # A resumed run keeps the version that it was started with.
    rules_version: int = RULES_VERSION


@dataclass(frozen=True)
class Section:
    name: str
    # Shared with the config that is saved, so that a key removed here is not saved.
    values: dict[str, Any]
    # The selected choice, if the section is a config group.
    choice: str | None
    context: CommandContext

    def convert_settings[T: Struct](self, schema: type[T]) -> T:
        return convert_settings(self.values, schema, f"{self.name}.")

    def convert_value(self, key: str, value_type: Any) -> Any:
        return convert_value(f"{self.name}.{key}", self.values.get(key), value_type)

    def is_overridden(self, key: str) -> bool:
        return f"{self.name}.{key}" in self.context.overridden_keys

    def belongs_to_other_choice(self, key: str) -> bool:
        """Return whether the group is swept, or `key` is from a recipe's replaced choice."""
        is_replaced = self.name in self.context.overridden_keys and not self.is_overridden(key)
        return is_replaced or self.name in self.context.swept_groups

    def list_accepted_keys(self, choice: str | None = None) -> list[str]:
        """Return the keys that conf/ defines for the whole section or for the built-in `choice`."""
        return [
            key.partition(".")[2]
            for key, choices in get_train_keys().items()
            if key.startswith(f"{self.name}.") and (not choices or choice in choices)
        ]

    def reject_ineffective_keys(self, keys: Iterable[str], condition: str, hint: str = "") -> None:
        """Reject overrides of `keys`, which have no effect under `condition`. A sweep warns."""
        for key in filter(self.is_overridden, keys):
            if self.values.get(key) is None:
                continue
            if not self.context.is_sweep:
                raise InputError(f"{self.name}.{key} has no effect {condition}. {hint}".rstrip())
            warn_about_input(
                f"Some jobs run without {self.name}.{key}, which has no effect {condition}."
            )
            del self.values[key]

    def reject_other_keys(self, accepted_keys: Iterable[str], **implied_values: Any) -> None:
        """Reject the keys outside `accepted_keys`, or remove them if they are another choice's.

        A key that equals its entry in `implied_values` restates the choice, and is accepted.
        """
        accepted_keys = set(accepted_keys)
        for key, value in list(self.values.items()):
            if key in accepted_keys or value in (None, implied_values.get(key)):
                continue
            full_key, is_swept = f"{self.name}.{key}", self.name in self.context.swept_groups
            choices = get_train_keys().get(full_key)
            if choices is None and not (is_swept and self.is_overridden(key)):
                raise make_unknown_key_error(full_key, get_train_keys())
            message = f"{full_key} has no effect with {self.name}={self.choice}"
            if self.is_overridden("_target_"):
                message = f"{full_key} has no effect with {self.name}._target_={self.target_path}"
            if not self.belongs_to_other_choice(key):
                others = " or ".join(f"{self.name}={choice}" for choice in choices or ())
                raise InputError(f"{message}. Remove it{others and ', or choose ' + others}.")
            if self.is_overridden(key):
                warn_about_input(f"{message}, so this job runs without it.")
            else:
                log.info(message)
            del self.values[key]

    @property
    def target_path(self) -> str:
        return str(self.values.get("_target_") or "")
