"""In 0.35 a request's keys are lists that must be brought up to date, and its context knows their positions."""

from collections.abc import Callable
from typing import Any, cast

from kvpool.engine.scheduler.view import BlockKey
from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.adapter.connector import ConnectorAdapter
from kvpool.vllm.adapter.views import VllmRequestView
from kvpool.vllm.releases.v0_35.config import Reader


class RequestView(VllmRequestView):
    @property
    def position(self) -> Callable[[BlockKey], int]:
        return cast("Callable[[BlockKey], int]", self._status.req_context.get_offload_key_position)

    def update_keys(self) -> None:
        self._status.update_offload_keys()


class Connector(ConnectorAdapter):
    config_reader: ConfigReader = Reader()
    view_class: type[VllmRequestView] = RequestView

    def match(self, status: Any, most_tokens: int | None) -> int:
        return int(self.scheduler._lookup(status, most_tokens))
