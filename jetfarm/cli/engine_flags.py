"""The flags of every command that starts a worker. One that is left out yields to the config."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from typer import Option

from jetfarm.config.checks import device_fault, key_env_fault, url_fault
from jetfarm.errors import BadInput
from jetfarm.protocol.money import nanos_of

LOCAL = ("dtype", "device", "speculation", "draft_model", "quantize", "engine_arg")
UPSTREAM = ("provider", "upstream_url", "upstream_key_env", "upstream_model")


def _option(text: str, metavar: str | None = None, default: str | bool = False) -> Any:
    panel = "Engine (of a worker that the command starts; overrides the config)"
    return Option(help=text, metavar=metavar, show_default=default, rich_help_panel=panel)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class EngineFlags:
    engine: Annotated[
        Literal["torch", "vllm", "upstream"] | None, _option("upstream forwards to a provider.", default="torch")
    ] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"] | None, _option("auto follows the hardware.", default="auto")
    ] = None
    device: Annotated[str | None, _option("auto, cpu, cuda or cuda:N.", default="auto")] = None
    speculation: Annotated[
        Literal["auto", "off"] | None, _option("auto drafts tokens while that pays.", default="auto")
    ] = None
    draft_model: Annotated[str | None, _option("A small model with the same vocabulary, to draft tokens.", "M")] = None
    quantize: Annotated[str | None, _option("int8 or int4. vllm: a method such as fp8, awq or gptq.", "METHOD")] = None
    engine_arg: Annotated[
        list[str] | None, _option("vllm: any of its own arguments. VALUE is JSON or text. Repeatable.", "KEY=VALUE")
    ] = None
    hourly_cost: Annotated[str | None, _option("What an hour of one worker costs you, for reports.", "AMOUNT")] = None
    provider: Annotated[str | None, _option("upstream: one of the model's providers in the config.", "NAME")] = None
    upstream_url: Annotated[str | None, _option("upstream, with no config: the endpoint, up to /v1.", "URL")] = None
    upstream_key_env: Annotated[str | None, _option("The environment variable that holds its key.", "VAR")] = None
    upstream_model: Annotated[str | None, _option("Its name for the model, if another.", "NAME")] = None

    def __post_init__(self) -> None:
        if empty := [name for name, value in vars(self).items() if value == ""]:
            raise BadInput(f"{flag(empty[0])} is empty.")
        for name, check in (("device", device_fault), ("upstream_url", url_fault), ("upstream_key_env", key_env_fault)):
            if (value := getattr(self, name)) and (fault := check(value)):
                raise BadInput(f"{flag(name)} {fault}.")
        if self.upstream_url and ("@" in self.upstream_url or "?" in self.upstream_url):
            raise BadInput(
                "--upstream-url takes no login or query, since other users can read a command line. "
                "Name a key with --upstream-key-env, or put the provider in a config."
            )
        if (upstream := self.given(*UPSTREAM)) and self.engine not in (None, "upstream"):
            raise BadInput(f"{upstream[0]} is for --engine upstream, not {self.engine}.")
        if self.forwards and (local := self.given(*LOCAL)):
            raise BadInput(f"The upstream engine runs no model itself, so it cannot honour {local[0]}. Leave it out.")
        if self.provider and self.upstream_url:
            raise BadInput("Pass --provider or --upstream-url, not both.")
        if not self.upstream_url and (details := self.given("upstream_key_env", "upstream_model")):
            raise BadInput(f"{details[0]} goes with --upstream-url. A provider in the config takes its settings there.")
        self.engine_arguments()
        self.hourly_nanos(Decimal(0))

    @property
    def forwards(self) -> bool:
        return self.engine == "upstream" or bool(self.given(*UPSTREAM))

    @property
    def loads(self) -> bool:
        return self.engine in ("torch", "vllm") or bool(self.given(*LOCAL))

    def given(self, *names: str) -> list[str]:
        """Those of `names`, or of all the flags, that were typed."""
        return [flag(name) for name in names or vars(self) if getattr(self, name)]

    def hourly_nanos(self, configured: Decimal) -> int:
        return nanos_of(self.hourly_cost or configured, "--hourly-cost")

    def engine_arguments(self) -> dict[str, object]:
        arguments: dict[str, object] = {}
        for pair in self.engine_arg or ():
            key, equals, text = pair.partition("=")
            if not (equals and key.strip("- ")):
                raise BadInput("--engine-arg takes KEY=VALUE, such as tensor_parallel_size=2 or enforce_eager=true.")
            try:
                arguments[key] = msgspec.json.decode(text)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                arguments[key] = text
        return arguments

    def arguments(self) -> list[str]:
        """As they would be typed."""
        typed = {name: value if isinstance(value, list) else [value] for name, value in vars(self).items() if value}
        return [f"{flag(name)}={value}" for name, values in typed.items() for value in values]
