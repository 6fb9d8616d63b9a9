"""Runs a session with the official Python SDK, and then loads it on a new connection.

ACPGATE_TOKEN=... python client.py URL PROMPT
"""

import asyncio
import contextlib
import json
import os
import sys

import acp
from acp.http.client import create_http_stream
from acp.schema import AllowedOutcome, RequestPermissionResponse, TextContentBlock
from acp.ws.client import create_websocket_stream


class Listener:
    """Notes what the agent says, and picks the first option of every question."""

    def __init__(self):
        self.said = []

    async def session_update(self, update, **_):
        if update.session_update == "agent_message_chunk":
            self.said.append(update.content.text)

    async def request_permission(self, options, **_):
        outcome = AllowedOutcome(outcome="selected", option_id=options[0].option_id)
        return RequestPermissionResponse(outcome=outcome)


@contextlib.asynccontextmanager
async def connected(url):
    headers = {"Authorization": f"Bearer {os.environ['ACPGATE_TOKEN']}"}
    if url.startswith("ws"):
        transport = await create_websocket_stream(url, headers=headers)
    else:
        transport = create_http_stream(url, headers=headers)
    listener = Listener()
    agent = acp.connect_to_agent(listener, transport)
    try:
        await agent.initialize(protocol_version=1)
        yield agent, listener.said
    finally:
        await agent.close()


async def main(url, text):
    async with connected(url) as (agent, live):
        session = (await agent.new_session(cwd="/project", mcp_servers=[])).session_id
        turn = await agent.prompt(
            session_id=session, prompt=[TextContentBlock(type="text", text=text)]
        )
    async with connected(url) as (agent, replayed):
        await agent.load_session(cwd="/project", session_id=session, mcp_servers=[])
    report = {"stopReason": turn.stop_reason, "live": live, "replayed": replayed}
    print(json.dumps(report))


asyncio.run(main(*sys.argv[1:]))
