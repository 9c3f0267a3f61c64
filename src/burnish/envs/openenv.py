"""The built-in `openenv`: an episode on an OpenEnv server, over its WebSocket protocol.

The server's HTTP routes for reset and step each build a new environment, so they cannot carry an episode.
"""

import json
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, validate_call
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from burnish.data.replies import json_in
from burnish.envs.tools import CallRefused, tool_schema
from burnish.errors import InputError, RunFailed, describe

_PATIENCE = 3.0  # seconds for a full server to free the place of an episode that has just ended
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_TOOL_FIELDS = {"type", "tool_name", "arguments"}  # of the actions that list and call tools


@dataclass
class _ServerTool:
    name: str
    schema: dict[str, Any]
    call: Callable[[str, Any], str]

    def __call__(self, arguments: Any) -> str:
        return self.call(self.name, arguments)


class OpenEnv:
    @validate_call
    def __init__(
        self,
        url: Annotated[str, Field(pattern=r"^(http|ws)s?://[^/\s]+")],
        action_field: str | None = None,
        observation_field: str | None = None,
        reset_arguments: dict[str, Any] | None = None,
        columns: list[str] | None = None,
    ) -> None:
        self._url = url.rstrip("/").removesuffix("/ws")
        self._action_field, self._observation_field = action_field, observation_field
        self._arguments, self._columns = reset_arguments or {}, columns or []
        try:
            self._is_local, _ = urlsplit(url).hostname in _LOOPBACK, urlsplit(url).port
        except ValueError:
            raise InputError("environment.url is not a URL. Check its host and port.") from None
        self._socket: ClientConnection | None = None
        self._connection = ExitStack()
        self.tools: list[_ServerTool] = []
        self._has_only_tools, self._reward, self._is_done = False, 0.0, False

    def reset(self, seed: int, **row: Any) -> str | None:
        data = {"seed": int(seed)} | self._arguments | {column: row[column] for column in self._columns}
        deadline = time.monotonic() + _PATIENCE
        while (reply := self._open(data)).get("code") == "CAPACITY_REACHED" and time.monotonic() < deadline:
            time.sleep(0.1)
        text = self._text(reply)
        self.tools = self._list_tools()
        if self._action_field:
            return text
        fields = self._action_fields()
        self._has_only_tools = bool(self.tools) and fields.keys() <= _TOOL_FIELDS
        if not self._has_only_tools:
            return f"{text}\n\nReply with one JSON object that has these fields: {json.dumps(fields)}"
        return None if text == "{}" and row.get("prompt") else text

    def step(self, action: str) -> tuple[str, float | None, bool]:
        """A turn that calls no tool."""
        if self._has_only_tools:
            return "", None, True
        data = {self._action_field: action} if self._action_field else json_in(action)
        if not isinstance(data, dict):
            return "Error: the reply is not one JSON object.", 0.0, False
        reply = self._ask("step", data)
        if reply.get("code") == "VALIDATION_ERROR" and not self._action_field:  # the model's own fault
            return f"Error: {_problems(reply)}", 0.0, False
        return self._text(reply), reply.get("reward") or 0.0, bool(reply.get("done"))

    def outcome(self) -> tuple[float, bool]:
        """What the tool calls since it was last asked have earned, and whether one ended the episode."""
        reward, self._reward = self._reward, 0.0
        return reward, self._is_done

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            with suppress(WebSocketException, OSError):
                socket.send(json.dumps({"type": "close"}))
            self._connection.close()

    def _list_tools(self) -> list[_ServerTool]:
        """A server with no tools answers with an error."""
        tools = []
        for tool in (self._mcp("tools/list", {}).get("result") or {}).get("tools", ()):
            parameters = tool.get("inputSchema") or tool.get("input_schema") or {"type": "object"}
            schema = tool_schema(tool["name"], tool.get("description") or "", parameters)
            tools.append(_ServerTool(tool["name"], schema, self._call_tool))
        return tools

    def _call_tool(self, name: str, arguments: Any) -> str:
        """As a step, since only steps are rewarded. A server with actions of its own takes it over MCP."""
        if self._is_done:
            raise CallRefused("the episode is over.")
        reply = self._ask("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        if reply.get("code") == "VALIDATION_ERROR":
            return _tool_result(self._mcp("tools/call", {"name": name, "arguments": arguments}))
        self._reward += reply.get("reward") or 0.0
        self._is_done = bool(reply.get("done"))
        observation = reply.get("observation", {})
        return _tool_result(observation) if "result" in observation else self._text(reply)

    def _mcp(self, method: str, parameters: dict[str, Any]) -> dict[str, Any]:
        return self._ask("mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters})

    def _open(self, data: dict[str, Any]) -> dict[str, Any]:
        self.close()
        address = self._url.replace("http", "ws", 1) if self._url.startswith("http") else self._url
        try:
            connection = connect(
                f"{address}/ws",
                proxy=None if self._is_local else True,
                ping_interval=None,  # a server that computes on its event loop answers none
                close_timeout=2,
                max_size=64 << 20,
            )
            self._socket = self._connection.enter_context(connection)
        except (WebSocketException, OSError) as error:
            raise RunFailed(f"no OpenEnv server answers at {self._url} ({describe(error)})") from None
        return self._ask("reset", data)

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        socket = self._socket
        assert socket is not None
        try:
            with suppress(ConnectionClosed):  # a server that is full says so first, and that is still there
                socket.send(json.dumps({"type": kind, "data": data}))
            return dict(json.loads(socket.recv())["data"])
        except (WebSocketException, OSError, ValueError, KeyError, TypeError) as error:
            raise RunFailed(f"the server at {self._url} broke off ({describe(error)})") from None

    def _text(self, reply: dict[str, Any]) -> str:
        if "observation" not in reply:
            advice = {
                "CAPACITY_REACHED": ". Lower environment.concurrency, or raise its max_concurrent_envs",
                "VALIDATION_ERROR": ". Check environment.action_field",
            }.get(reply.get("code", ""), "")
            raise RunFailed(f"the server answered {reply.get('code')} ({_problems(reply)}){advice}")
        observation, field = reply["observation"], self._observation_field
        if field and field not in observation:
            raise RunFailed(f"observations have {', '.join(observation)}, and no observation_field '{field}'")
        shown = observation[field] if field else {k: v for k, v in observation.items() if k != "metadata"}
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)

    def _action_fields(self) -> dict[str, Any]:
        address = self._url.replace("ws", "http", 1) if self._url.startswith("ws") else self._url
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if self._is_local else None))
        try:
            with opener.open(f"{address}/schema", timeout=30) as response:
                schema = json.load(response)["action"]
        except (OSError, ValueError, KeyError) as error:
            raise RunFailed(f"{address}/schema gives no action schema ({describe(error)})") from None
        fields = {name: entry for name, entry in schema["properties"].items() if name != "metadata"}
        return fields | {key: schema[key] for key in ("$defs",) if key in schema}


def _tool_result(answer: dict[str, Any]) -> str:
    if error := answer.get("error"):
        raise CallRefused(error.get("message") if isinstance(error, dict) else error)
    result = answer.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):  # as MCP wraps it
        text = "\n".join(part.get("text", "") for part in result["content"])
        if result.get("is_error") or result.get("isError"):
            raise CallRefused(text)
        return text
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _problems(reply: dict[str, Any]) -> str:
    errors = [f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in reply.get("errors") or ()]
    return ("; ".join(errors) or str(reply.get("message")))[:400]
