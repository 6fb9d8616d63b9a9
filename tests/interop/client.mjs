// Runs a session with the official TypeScript SDK, and then loads it on a new connection.
//
//   ACPGATE_TOKEN=... node client.mjs URL PROMPT

import * as acp from "@agentclientprotocol/sdk";
import { createHttpStream } from "@agentclientprotocol/sdk/experimental/http-client";
import { createWebSocketStream } from "@agentclientprotocol/sdk/experimental/ws-client";
import { WebSocket } from "ws";

const [url, text] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.ACPGATE_TOKEN}` };
const setup = { cwd: "/project", mcpServers: [] };

/** Does `work` on a new connection, and also returns what the agent said meanwhile. */
async function connected(work) {
  const said = [];
  const stream = url.startsWith("ws")
    ? createWebSocketStream(url, { headers, WebSocket })
    : createHttpStream(url, { headers });
  const result = await acp
    .client({ name: "interop" })
    .onNotification(acp.methods.client.session.update, ({ params: { update } }) => {
      if (update.sessionUpdate === "agent_message_chunk") said.push(update.content.text);
    })
    .onRequest(acp.methods.client.session.requestPermission, ({ params: { options } }) => ({
      outcome: { outcome: "selected", optionId: options[0].optionId },
    }))
    .connectWith(stream, async (agent) => {
      await agent.request(acp.methods.agent.initialize, { protocolVersion: 1 });
      return work(agent);
    });
  return [result, said];
}

const [{ sessionId, stopReason }, live] = await connected(async (agent) => {
  const session = await agent.request(acp.methods.agent.session.new, setup);
  const prompt = { sessionId: session.sessionId, prompt: [{ type: "text", text }] };
  return { ...session, ...(await agent.request(acp.methods.agent.session.prompt, prompt)) };
});
const [, replayed] = await connected((agent) =>
  agent.request(acp.methods.agent.session.load, { sessionId, ...setup }),
);
console.log(JSON.stringify({ stopReason, live, replayed }));
